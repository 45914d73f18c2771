"""Expands a named study, or a list of configs, into tables whose entries list their runs."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from ..datasets.common import get_inner_datasets
from ..datasets.saved_split import SPLIT_FILE
from ..errors import ConfigError, UsageError
from ..inference.preprocessing import get_test_dataset_config
from ..robustness.config import RobustnessConfig
from ..training.config_files import CONFIG_DIR, PathLike, get_metric_configs, read_config
from ..training.experiment import Experiment
from .run import IGNORED_KEYS, Run, check_data_unchanged, compute_fingerprint, get_clean_metrics

DEFAULT_SEEDS = 3


class MetricSpec(NamedTuple):
    """A table column: the stored result `key`, in multiples of `unit`."""

    heading: str
    key: str
    digits: int = 2
    unit: float = 1
    has_t_test: bool = True


METRIC_SPECS = {
    'accuracy': MetricSpec('Accuracy', 'accuracy/top1'),
    'fgsm': MetricSpec('FGSM', 'robustness/paper-fgsm'),
    'pgd': MetricSpec('PGD', 'robustness/paper-pgd'),
    'jsma': MetricSpec('JSMA', 'robustness/paper-jsma'),
    'newtonfool': MetricSpec('NewtonFool', 'robustness/paper-newtonfool'),
    'reliable': MetricSpec('Reliable', 'robustness/reliable'),
    'rho_adv': MetricSpec('rho_adv', 'robustness/rho_adv', digits=3),
    'masking': MetricSpec('Masking flags', 'robustness/masking_flags', digits=1, has_t_test=False),
    # The papers count a multiplication and its addition as one operation.
    'flops': MetricSpec('FLOPs (M)', 'multiply_adds', unit=1e6, has_t_test=False),
    'parameters': MetricSpec('Parameters (M)', 'parameters', digits=3, unit=1e6, has_t_test=False),
    'seconds': MetricSpec('Training time (s)', 'seconds', digits=1, has_t_test=False),
    'cpu_seconds': MetricSpec('CPU time (s)', 'cpu_seconds', digits=1, has_t_test=False),
}
ATTACK_METRICS = [name for name, spec in METRIC_SPECS.items() if spec.key.startswith('robustness/')]


@dataclass(frozen=True)
class TableEntry:
    """The runs of one method in one setting."""

    runs: list[Run]
    branch: str | None = None  # the SPS branch whose accuracy is reported, if not the prediction's
    published: dict[str, float] = field(default_factory=dict)  # empty unless the recipe is equal
    test_images: int | None = None  # the size of the paper's test set


class Table(NamedTuple):
    """A planned table. `entries` is keyed by setting and then by method, the baseline first."""

    title: str
    metrics: list[str]
    entries: dict[str, dict[str, TableEntry]]
    note: str = ''


def get_unique_runs(tables: Sequence[Table]) -> list[Run]:
    """Return each run once, sorted by seed, so that a study that stops early has every row."""
    entries = (e for table in tables for rows in table.entries.values() for e in rows.values())
    runs: dict[Path, Run] = {}
    for run in (run for entry in entries for run in entry.runs):
        if run.directory not in runs or (run.robustness and not runs[run.directory].robustness):
            runs[run.directory] = run
    return sorted(runs.values(), key=lambda run: run.seed)


@dataclass
class Planner:
    """Plan tables with the caller's options. Where one is None, the study's own value applies."""

    work_dir: Path
    data_root: PathLike | None
    cfg_options: dict
    fast: bool | None
    seeds: int | None
    last_epochs: int | None
    attack_overrides: dict | None  # None disables the attacks

    def __post_init__(self) -> None:
        # Equal configs share a directory, whatever their names and whichever study lists them.
        paths = self.work_dir.glob('runs/*-*')
        self._directories = {path.name.rpartition('-')[2]: path for path in paths}

    def plan_tables(
        self, names: list[str], reduced: bool, settings: list[str], methods: list[str]
    ) -> list[Table]:
        """Plan configs, or one study restricted to `settings` and `methods` if those are given."""
        if 'randomness.seed' in self.cfg_options:
            raise UsageError('A comparison sets the seeds itself. Use `seeds`.')
        studies = [study for name in names if (study := _read_study(name))]
        if not names or (studies and len(names) > 1):
            raise UsageError('Give either configs or one study.')
        if not studies and (reduced or settings or methods):
            raise UsageError('`reduced`, `settings` and `methods` are for a study, not configs.')
        if studies:
            tables = self._plan_study(*studies[0], reduced, settings, methods)
        else:
            tables = self._plan_configs(names)
        runs = get_unique_runs(tables)
        types = sorted({str(get_test_dataset_config(run.cfg)['type']) for run in runs})
        if self.data_root and len(types) > 1:
            advice = ' Choose among them with `settings`.' if studies else ''
            raise UsageError(f'`data_root` is ambiguous for {", ".join(types)}.{advice}')
        check_data_unchanged(runs)
        return tables

    def _load_config(self, name: str, options: dict, validate: bool) -> Config:
        """Return the config that is fingerprinted. Any further setting belongs in execution.py."""
        experiment = Experiment(read_config(name), name)
        experiment.apply_options(options | self.cfg_options, self.fast)
        experiment.keep_stages(*('train', 'val') if validate else ('train',))
        if not experiment.config.get('test_dataloader'):
            raise ConfigError(f'{name} has no test_dataloader.')
        # All configs on the same images share one split, unless they name an existing one.
        dataset = get_inner_datasets(experiment.config.train_dataloader.dataset)[0]
        source = {key: dataset.get(key) for key in ('data_root', 'image_dir', 'split_seed')}
        source['data_root'] = os.path.expanduser(self.data_root or '') or source['data_root']
        split_path = Path(dataset.get('split_file') or '').expanduser()
        if not (split_path.name == SPLIT_FILE and split_path.is_file()):
            split_path = self.work_dir / 'splits' / compute_fingerprint(source) / SPLIT_FILE
        experiment.locate_data(self.data_root, split_path.parent)
        return experiment.config

    def _filter_metrics(self, names: Sequence[str]) -> list[str]:
        return [n for n in names if self.attack_overrides is not None or n not in ATTACK_METRICS]

    def _plan_runs(
        self, name: str, cfg: Config, seeds: int, last_epochs: int, attack: dict | None
    ) -> list[Run]:
        last_epochs = self.last_epochs or last_epochs
        if last_epochs > 1 and last_epochs > cfg.train_cfg.get('max_epochs', 0):
            raise UsageError(f'{name} trains for under {last_epochs} epochs. Lower `last_epochs`.')
        robustness = None
        if attack is not None and self.attack_overrides is not None:
            protocol = 'paper' if attack.get('norm', 'Linf').lower() == 'linf' else 'reliable'
            robustness = {'protocol': protocol, **attack, **self.attack_overrides}
            RobustnessConfig(**robustness)  # so that an invalid value shows before training
        settings = cfg.to_dict()
        without_attacks = settings | {'test_evaluator': get_clean_metrics(cfg)}
        key = compute_fingerprint([without_attacks, last_epochs])
        # 0.3.0 also stored runs in directories that 0.2.0 had named after the whole config.
        root = self._directories.get(compute_fingerprint([settings, last_epochs]))
        root = self._directories.setdefault(key, root or self.work_dir / 'runs' / f'{name}-{key}')
        return [
            Run(name, seed, cfg, root / f'seed{seed}', last_epochs, robustness)
            for seed in range(self.seeds or seeds)
        ]

    def _plan_configs(self, names: Sequence[str]) -> list[Table]:
        """Plan one row per config. All use the first one's attacks, so that they are comparable."""
        stems = [Path(name).stem for name in names]
        labels = stems if len(set(stems)) == len(names) else names
        configs = [self._load_config(name, {}, True) for name in names]
        metrics = get_metric_configs(configs[0].get('test_evaluator'))
        metric: dict = next((m for m in metrics if m['type'] == 'Robustness'), {})
        attack = {key: metric[key] for key in ('eps', 'norm', 'max_images') if key in metric}
        rows = {
            label: TableEntry(self._plan_runs(stem, cfg, DEFAULT_SEEDS, 1, attack))
            for label, stem, cfg in zip(labels, stems, configs)
        }
        return [
            Table('Results', self._filter_metrics(['accuracy', *ATTACK_METRICS]), {'': rows}),
            Table('Cost', ['parameters', 'flops', 'seconds'], {'': rows}),
        ]

    def _plan_study(
        self, study: Config, specs: list, reduced: bool, settings: list[str], methods: list[str]
    ) -> list[Table]:
        columns = 'reduced' if reduced else 'settings'
        _check_choices('settings', settings, [name for spec in specs for name in spec[columns]])
        _check_choices('methods', methods, [name for spec in specs for name in spec.rows])
        configs: dict[tuple[str, str], Config] = {}
        tables = []
        for spec in specs:
            entries: dict[str, dict[str, TableEntry]] = {}
            for setting, method in product(spec[columns], spec.rows):
                if setting in (settings or [setting]) and method in (methods or [method]):
                    if (method, setting) not in configs:
                        configs[method, setting] = self._load_study_config(study, method, setting)
                    entry = self._plan_entry(study, spec, method, setting, configs[method, setting])
                    rows = entries.setdefault(study.settings[setting].label, {})
                    rows[study.methods[method].label] = entry
            if entries and (metrics := self._filter_metrics(spec.figures)):
                suffix, note = (' (reduced)', '') if reduced else ('', spec.get('note', ''))
                tables.append(Table(spec.title + suffix, metrics, entries, note))
        if not tables:
            raise UsageError('These options exclude every table of the study.')
        return tables

    def _load_study_config(self, study: Config, method_name: str, setting_name: str) -> Config:
        method, setting = study.methods[method_name], study.settings[setting_name]
        options = {**setting.get('options', {}), **method.get('options', {})}
        if 'baseline' in method:
            path = Path(study.filename).parents[1] / 'baselines' / f'{method.baseline}.py'
            model = Config.fromfile(path).model
            options |= {'model.type': model.type, 'model.regularisers': model.regularisers}
        name = f'{method.get("config", "plain")}_{setting.get("config", setting_name)}'
        return self._load_config(name, options, setting.get('validate', True))

    def _plan_entry(
        self, study: Config, spec: Any, method_name: str, setting_name: str, cfg: Config
    ) -> TableEntry:
        method, setting = study.methods[method_name], study.settings[setting_name]
        seeds = setting.get('more_seeds', {}).get(method_name, setting.get('seeds', study.seeds))
        last_epochs = setting.get('last_epochs', study.last_epochs)
        attack = setting.get('robustness', {}) if {*spec.figures} & {*ATTACK_METRICS} else None
        runs = self._plan_runs(f'{method_name}_{setting_name}', cfg, seeds, last_epochs, attack)
        is_paper_recipe = self.last_epochs in (None, last_epochs) and all(
            key.rpartition('.')[2] in IGNORED_KEYS for key in self.cfg_options
        )
        has_other_eps = 'eps' in (self.attack_overrides or {})
        cells = zip(product(spec.figures, spec.settings), spec.rows[method_name])
        published = {
            metric: value
            for (metric, column), value in cells
            if is_paper_recipe and column == setting_name and value is not None
            if not (has_other_eps and metric in ATTACK_METRICS)
        }
        return TableEntry(runs, method.get('branch'), published, setting.get('test_images'))


def _read_study(name: str) -> tuple[Config, list] | None:
    """Return the shipped study that `name` refers to, if any, and the requested tables in it."""
    match = re.fullmatch(r'([a-z]+)(?:_(table\d+))?', name)
    if not match or not (path := CONFIG_DIR / 'studies' / f'{match[1]}.py').is_file():
        return None
    study = Config.fromfile(path)
    if match[2] and match[2] not in study.tables:
        known = ', '.join(f'{match[1]}_{table}' for table in study.tables)
        raise UsageError(f'There is no study {name}, only {known}.')
    return study, [study.tables[match[2]]] if match[2] else list(study.tables.values())


def _check_choices(parameter: str, requested: list[str], known: list[str]) -> None:
    if unknown := [name for name in requested if name not in known]:
        choices = ', '.join(dict.fromkeys(known))
        raise UsageError(f'`{parameter}`: this study has no {unknown[0]}, only {choices}.')
