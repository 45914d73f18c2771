"""One config with one seed, and the files in its directory."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import DataError, UsageError
from ..files import write_atomically
from ..training.config_files import get_metric_configs
from ..training.experiment import Experiment

FORMAT_VERSION = 1
PROTOCOL_VERSION = 2  # increased when the attacks change, so that stored accuracies are recomputed
VERSION = next((package.version for package in metadata.distributions(name='fgreg_plugin')), 'dev')
UNRECORDED_VERSION = '0.3.0 or earlier'
# Config keys that do not affect a run's result.
IGNORED_KEYS = ('work_dir', 'log_level', 'num_workers', 'persistent_workers', 'pin_memory')


def compute_fingerprint(settings: Any) -> str:
    """Hash nested settings. Stored studies are found by this hash, so it must never change."""

    def normalize(value: Any, key: str = '') -> Any:
        if isinstance(value, dict):
            return {str(k): normalize(v, k) for k, v in value.items() if k not in IGNORED_KEYS}
        if isinstance(value, list | tuple):
            return [normalize(item) for item in value]
        return os.path.realpath(value) if key == 'data_root' and value else value

    text = json.dumps(normalize(settings), sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def get_clean_metrics(cfg: Config) -> list[dict]:
    """Return the test metrics other than `Robustness`, which a study configures itself."""
    return [m for m in get_metric_configs(cfg.get('test_evaluator')) if m['type'] != 'Robustness']


def write_results(path: Path, results: dict) -> None:
    record = {'format_version': FORMAT_VERSION, 'figures': results}
    write_atomically(path, json.dumps(record, indent=2).encode())


def _read_results(path: Path) -> dict:
    try:
        record = json.loads(path.read_bytes())
        if (version := record['format_version']) == FORMAT_VERSION:
            return dict(record['figures'])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f'{path} is damaged. Delete its directory to run it again.') from error
    raise UsageError(f'{path} has format {version!r}, but this version reads {FORMAT_VERSION}.')


@dataclass(frozen=True, eq=False)
class Run:
    """A training run of a study. Its directory is named after the fingerprint of its config."""

    name: str
    seed: int
    cfg: Config
    directory: Path
    last_epochs: int  # accuracy is the mean over this many final epochs
    robustness: dict | None  # the `Robustness` metric's settings, if the model is attacked

    def __str__(self) -> str:
        return f'{self.name}, seed {self.seed}'

    @property
    def result_path(self) -> Path:
        return self.directory / 'result.json'

    @property
    def robustness_path(self) -> Path:
        fingerprint = compute_fingerprint(self.robustness)
        return self.directory / f'robustness{PROTOCOL_VERSION}-{fingerprint}.json'

    @property
    def error_path(self) -> Path:
        return self.directory / 'error.txt'

    @property
    def has_progress(self) -> bool:
        return self.result_path.exists() or any(self.directory.glob('*.pth'))

    @property
    def is_finished(self) -> bool:
        return self.result_path.exists() and (not self.robustness or self.robustness_path.exists())

    def get_state(self) -> str:
        if self.is_finished:
            return 'finished'
        if self.error_path.exists():
            return 'failed'
        if self.directory.exists():
            return 'trained' if self.result_path.exists() else 'interrupted'
        same_seed = self.directory.parents[1].glob(f'*/{self.directory.name}')
        names = (path.parent.name.rpartition('-')[0] for path in same_seed)
        return 'config changed' if self.name in names else 'new'

    def read_results(self) -> dict:
        """Return the results that have been stored so far."""
        attack_results = _read_results(self.robustness_path) if self.robustness else {}
        return _read_results(self.result_path) | attack_results

    def read_versions(self) -> list[str]:
        """Return each version of this package that has trained, tested or attacked this run."""
        if not self.has_progress:
            return []
        path = self.directory / 'versions.txt'
        return path.read_text().splitlines() if path.exists() else [UNRECORDED_VERSION]

    def record_provenance(self) -> None:
        """Store this package's version and, before training starts, the digest of the data."""
        versions = '\n'.join(dict.fromkeys([*self.read_versions(), VERSION]))
        write_atomically(self.directory / 'versions.txt', versions.encode())
        if not self.has_progress:
            write_atomically(self.directory / 'data.sha256', _hash_data(self.cfg))


def _hash_data(cfg: Config) -> bytes:
    """Hash each image's name, size and label, but not its timestamps, which copying changes."""
    digest, experiment = hashlib.sha256(), Experiment(cfg)
    for dataset in map(experiment.build_dataset, ('train', 'test')):
        for index in range(len(dataset)) if hasattr(dataset, 'get_data_info') else ():
            info = dataset.get_data_info(index)
            path = info.get('img_path') or ''
            size = os.path.getsize(path) if os.path.isfile(path) else None
            digest.update(ascii((os.path.basename(path), size, info.get('gt_label'))).encode())
            digest.update(info['img'].tobytes() if 'img' in info else b'')
    return digest.hexdigest().encode()


def check_data_unchanged(runs: Sequence[Run]) -> None:
    """Refuse to reuse or resume a run whose data has changed. Each dataset is read once."""
    digests: dict[str, bytes | None] = {}
    for run in runs:
        if not ((digest_path := run.directory / 'data.sha256').is_file() and run.has_progress):
            continue
        datasets = [run.cfg.train_dataloader.dataset, run.cfg.test_dataloader.dataset]
        if (key := compute_fingerprint(datasets)) not in digests:
            try:
                digests[key] = _hash_data(run.cfg)
            except (UsageError, OSError):  # tables can be made on a machine without the data
                digests[key] = None
        if digests[key] not in (None, digest_path.read_bytes()):
            raise DataError(
                f'The images or labels of {run} have changed since it was trained. Use another '
                f'`work_dir`, or delete {run.directory.parent}'
            )
