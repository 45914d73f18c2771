"""Keeps the head, the datasets and a loaded checkpoint on one table of classes."""

import os
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

from mmpretrain.datasets import CustomDataset
from mmpretrain.registry import DATASETS

from ..errors import DataError, format_examples
from .common import normalize_name

OWN_DATA_ADVICE = 'To train on class directories, give them as `data` in place of a config.'
type Classes = Sequence[str] | None


class ClassTableSource:
    """A transform that uses a model of its own, whose classes must be those of the data."""

    class_tables: dict[str, Classes]


def get_dataset_classes(dataset: Any) -> Classes:
    return getattr(dataset, 'metainfo', {}).get('classes')


def get_class_tables(dataset: Any, source: str) -> dict[str, Classes]:
    """Return the classes of a dataset under the key `source`, and those of its transforms."""
    tables = {source: get_dataset_classes(dataset)}
    while hasattr(dataset, 'dataset'):
        dataset = dataset.dataset
    if type(dataset) is CustomDataset and not dataset.ann_file:
        hidden = [
            name for name in tables[source] or () if name in ('.ipynb_checkpoints', '__MACOSX')
        ]
        if hidden:
            raise DataError(f'CustomDataset takes {hidden[0]} for a class. {OWN_DATA_ADVICE}')
    for transform in getattr(getattr(dataset, 'pipeline', None), 'transforms', ()):
        tables |= transform.class_tables if isinstance(transform, ClassTableSource) else {}
    return tables


def describe_class_directories(dataset_config: dict) -> str:
    """Name the directories that MMPretrain's `CustomDataset` or `ImageNet` takes for classes."""
    parts = [dataset_config.get(key) for key in ('data_root', 'data_prefix', 'split')]
    root = os.path.join(*[part for part in parts if part and isinstance(part, str)][:2] or [''])
    if dataset_config.get('type') not in ('CustomDataset', 'ImageNet') or not os.path.isdir(root):
        return ''
    names = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    return f' {root} has {len(names)} directories: {format_examples(names)}. {OWN_DATA_ADVICE}'


def lacks_class_count(head_config: Any) -> bool:
    # A head without `in_channels` has no classifier of its own, and so takes no class count.
    is_classifier = isinstance(head_config, dict) and 'in_channels' in head_config
    return is_classifier and head_config.get('num_classes') is None


def count_classes(loader: Any) -> int:
    """Return the number of classes in a data loader, or in the config of one."""
    dataset = loader['dataset'] if isinstance(loader, dict) else getattr(loader, 'dataset', None)
    classes = get_dataset_classes(DATASETS.build(dataset) if isinstance(dataset, dict) else dataset)
    if not classes:
        raise DataError('The data has no class names to count. Set model.head.num_classes.')
    return len(classes)


def check_same_classes(tables: dict[str, Classes]) -> None:
    """Raise unless all tables are equal. The keys name their sources, such as 'the test data'."""
    known = [
        (source, [*map(normalize_name, map(str, names))])
        for source, names in tables.items()
        if names
    ]
    for (source, names), (other_source, other_names) in pairwise(known):
        for label, (name, other_name) in enumerate(zip_longest(names, other_names)):
            if name != other_name:
                raise DataError(
                    f'The classes differ: label {label} is {name!r} in {source} ({len(names)} '
                    f'classes), but {other_name!r} in {other_source} ({len(other_names)} classes).'
                )


def check_class_count(head: Any, classes: Classes) -> None:
    count = getattr(head, 'num_classes', None)
    if classes and count is not None and count != len(classes):
        raise DataError(
            f'The head has num_classes={count}, but the data has {len(classes)} classes '
            f'({format_examples([*map(str, classes)])}). Set '
            'model.head.num_classes=None to take the count from the data.'
        )
