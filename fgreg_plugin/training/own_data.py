"""Prepares the experiment of `train_model(data=...)`, from class directories or a label file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..attacks.ball import parse_eps
from ..checkpoints import Checkpoint
from ..checkpoints.config_sanitizer import sanitize_model_config
from ..datasets import choose_load_transform
from ..datasets.common import normalize_name
from ..datasets.dataset_index import (
    DEFAULT_WORK_DIRS,
    DatasetIndex,
    find_label_files,
    read_dataset_index,
)
from ..datasets.groups import find_group_column, read_group_keys
from ..datasets.saved_split import SPLIT_FILE, SavedSplit, SplitRecord
from ..engine.frozen import is_frozen_fit
from ..errors import DataError, UsageError, format_examples
from ..files import check_output_path, resolve_path
from ..images.options import DecodingOptions
from .config_files import PathLike, get_adversarial_config
from .experiment import Experiment
from .recipe import DEFAULT_BACKBONE, DEFAULT_METHOD, make_config

CONFIG_FILE = 'config.py'


class PreparedData(NamedTuple):
    experiment: Experiment
    dataset_index: DatasetIndex
    records: dict[str, SplitRecord]
    earlier_records: dict[str, SplitRecord]
    initial: Checkpoint | None


def _resolve_work_dir(work_dir: PathLike | None, data: Path, suffix: str) -> Path:
    path = resolve_path(work_dir or f'{DEFAULT_WORK_DIRS}/{data.stem}_{suffix}')
    check_output_path(path, 'work_dir')
    if path.is_relative_to(data) and not path.is_relative_to(data / DEFAULT_WORK_DIRS):
        raise UsageError(f'{path} would be taken for a class. Put `work_dir` outside the data.')
    return path


def _read_resumed_experiment(file: Path, recipe: Mapping, adversarial: Any) -> Experiment:
    experiment = Experiment.read(file)
    for option, saved in experiment.config.get('made_with', {}).items():
        if recipe[option] not in (None, saved):
            raise UsageError(
                f'{file} has `{option}` {saved}, and cannot resume with {recipe[option]}.'
            )
    if recipe['fine_tune'] and is_frozen_fit(experiment.config):
        raise UsageError(f'{file} has a frozen backbone, and cannot resume with `fine_tune`.')
    eps = get_adversarial_config(experiment.config).get('eps')
    if adversarial and (eps is None or parse_eps(eps) != parse_eps(adversarial)):
        saved = 'no `adversarial`' if eps is None else f'`adversarial` {eps}'
        raise UsageError(f'{file} has {saved}, and cannot resume with {adversarial}.')
    return experiment


def _remove_unreadable(index: DatasetIndex, split: SavedSplit) -> DatasetIndex:
    readable = split.inspect(index.samples, skip_unreadable=True)
    samples = [sample for sample in index.samples if sample.name in readable]
    remaining = {sample.label for sample in samples if sample.split == 'train'}
    skipped = [sample for sample in index.samples if sample.name not in readable]
    if errors := [split.unreadable[s.name] for s in skipped if s.label not in remaining]:
        raise DataError(f'A class has no readable training image: {format_examples(errors, " ")}')
    reasons = {'unreadable images, which audit.csv lists': [sample.path for sample in skipped]}
    return index._replace(samples=samples, skipped_paths=index.skipped_paths | reasons)


def _choose_loader(index: DatasetIndex, initial_config: Mapping | None) -> dict:
    """Choose how to decode. A model that continues keeps its value range and background."""
    dataset = ((initial_config or {}).get('test_dataloader') or {}).get('dataset') or {}
    options = DecodingOptions.from_config(next(iter(dataset.get('pipeline') or ()), {}))._asdict()
    defaults = DecodingOptions()._asdict()
    loader = choose_load_transform([s.path for s in index.samples if s.split == 'train'])
    return loader | {name: value for name, value in options.items() if value != defaults[name]}


def prepare_own_data(
    data: PathLike,
    image_dir: PathLike | None,
    work_dir: PathLike | None,
    recipe: Mapping,
    *,
    group_column: str | None,
    adversarial: Any,
    resume: bool,
    initial: Checkpoint | None,
    has_weights: bool,
) -> PreparedData:
    """Check and split the images, and make or reread the config. No file is written.

    `recipe` holds `method`, `backbone`, `size`, `epochs` and `fine_tune`, with None for a default.
    An `initial` checkpoint gives the defaults, and its classes keep their labels.
    """
    initial_config: Any = initial and (initial.config if 'cfg' in initial.meta else {})
    made_with = (initial_config or {}).get('made_with', {})
    sanitize_model_config({'model_name': made_with.get('backbone', DEFAULT_BACKBONE)})
    recipe = {name: value or made_with.get(name) for name, value in recipe.items()}
    data_root, method = resolve_path(data), recipe['method'] or DEFAULT_METHOD
    directory = _resolve_work_dir(work_dir, data_root, method + '_adversarial' * bool(adversarial))
    dataset: dict = dict(data_root=str(data_root), split_file=str(directory / SPLIT_FILE))
    dataset['skip_unreadable'] = True
    if image_dir:
        if not find_label_files(data_root):
            raise UsageError(f'`image_dir` goes with a label file, but {data_root} has none.')
        dataset['image_dir'] = str(resolve_path(image_dir))
    index = read_dataset_index(dataset['data_root'], dataset.get('image_dir'))
    if initial and initial.classes:
        known = [normalize_name(name) for name in initial.classes]
        index = index._replace(classes=list(dict.fromkeys([*known, *index.classes])))
        dataset['classes'] = index.classes
    resumed = None
    if resume and (directory / CONFIG_FILE).is_file():
        resumed = _read_resumed_experiment(directory / CONFIG_FILE, recipe, adversarial)
        saved_column = resumed.config.train_dataloader.dataset.get('group_column')
        if group_column not in (None, saved_column):
            raise UsageError(
                f'The run has `group_column` {saved_column}, and cannot resume with {group_column}.'
            )
    if (
        group_column := saved_column
        if resumed
        else group_column or find_group_column(index.samples)
    ):
        read_group_keys(index.samples, group_column)  # fails before the images are decoded
        dataset['group_column'] = group_column
    split = SavedSplit(directory / SPLIT_FILE)
    index = _remove_unreadable(index, split)
    if initial:  # its validation images stay held out, if they are here
        initial = initial.select_held_out_model(split.list_digests(index.samples))
        split.history = initial.data_record
    loader = _choose_loader(index, initial_config)
    records = split.draw(index.samples, 0, loader, group_column)
    splits = {sample.path: records[sample.name].split for sample in index.samples}

    if resumed:
        experiment = resumed
        stages = experiment.get_loaders()
        options: dict[str, Any] = {f'{stage}_dataloader.dataset': dataset for stage in stages}
        experiment.apply_options(options)
    else:
        train_paths = [path for path, name in splits.items() if name == 'train']
        options = {
            **recipe,
            'method': method,
            'adversarial': bool(adversarial),
            'has_weights': has_weights,
            'fine_tune': bool(recipe['fine_tune']),
            'loader': loader,
            'initial_config': initial_config,
        }
        experiment = Experiment(make_config(dataset, index.classes, train_paths, **options))
    if 'val' not in splits.values():
        experiment.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    experiment.update(work_dir=str(directory))
    experiment.splits[dataset['split_file']] = split
    return PreparedData(experiment, index, records, split.records, initial)
