"""Groups of related images, which stay on one side of every split, and their folds and weights."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import DataError, format_examples
from .common import Sample
from .label_file import MISSING_VALUE, normalize_header
from .near_duplicates import label_components, pair_equal_keys

GROUP_HEADERS = ('group', 'groupid')
FOLD_COUNT = 5


def find_group_column(samples: Sequence[Sample]) -> str | None:
    """Return the header of a column named 'group', unless it sorts the classes into families."""
    headers = [name for name, _ in samples[0].cells if normalize_header(name) in GROUP_HEADERS]
    if not headers:
        return None
    pairs = set(zip((sample.label for sample in samples), read_group_keys(samples, headers[0])))
    return headers[0] if len(pairs) > len(dict(pairs)) else None


def read_group_keys(samples: Sequence[Sample], column: str | None) -> list[str]:
    """Return each sample's value in `column`, or '' if it has none."""
    if column is None:
        return [''] * len(samples)
    headers = dict.fromkeys(name for sample in samples for name, _ in sample.cells)
    matches = {name for name in headers if normalize_header(name) == normalize_header(column)}
    if not matches:
        raise DataError(
            f'`group_column` {column!r} is no column of the data, beside its path and label. '
            + (f'It has {format_examples([*headers], limit=20)}.' if headers else 'It needs a CSV.')
        )
    values = (next((v for name, v in sample.cells if name in matches), '') for sample in samples)
    return [
        ''
        if MISSING_VALUE.fullmatch(value)
        else unicodedata.normalize('NFKC', ' '.join(value.split())).casefold()
        for value in values
    ]


def merge_groups(*key_lists: Sequence[str]) -> np.ndarray:
    """Number the groups of the images that share a key in any list. An empty key joins nothing."""
    pairs = [pair for keys in key_lists for pair in pair_equal_keys(keys)]
    return label_components(len(key_lists[0]), pairs)


def count_group_labels(groups: Iterable[int], labels: Iterable) -> dict[int, Counter]:
    """Count the images of each class in each group."""
    counts = defaultdict[int, Counter](Counter)
    for group, label in zip(groups, labels):
        counts[int(group)][label] += 1
    return counts


def select_held_out_groups(
    candidates: dict[int, Counter], class_sizes: Counter, open_labels: set
) -> set[int]:
    """Take `candidates` in order, until about one fold of each class in `open_labels` is held out.

    Every class keeps an image for training.
    """
    targets = {
        label: max(round(size / FOLD_COUNT), 1) if label in open_labels else 0
        for label, size in class_sizes.items()
    }
    selected, counts = set[int](), Counter[str]()

    def select_group(group: int) -> None:
        if all(
            counts[label] + size < class_sizes[label] for label, size in candidates[group].items()
        ):
            selected.add(group)
            counts.update(candidates[group])

    for group, sizes in candidates.items():
        gaps = [(targets[label] - counts[label], size) for label, size in sizes.items()]
        if sum(abs(gap - size) - abs(gap) for gap, size in gaps) < 0:
            select_group(group)
    # Where every group is too large, the smallest must do, or the class would go untested.
    for group, sizes in sorted(candidates.items(), key=lambda item: item[1].total()):
        majority = sizes.most_common(1)[0][0]
        if targets[majority] and not counts[majority] and (len(sizes) == 1 or not selected):
            select_group(group)
    return selected


def assign_folds(groups: np.ndarray, labels: np.ndarray, is_validation: np.ndarray) -> np.ndarray:
    """Return each image's fold, stratified by class. The validation groups, if any, are fold 0."""
    sizes = np.zeros((FOLD_COUNT, labels.max() + 1))
    fold_by_group = dict.fromkeys(groups[is_validation].tolist(), 0)
    first_fold, counts = int(is_validation.any()), count_group_labels(groups, labels)
    # Shuffled, since file order may follow time. The large groups come first, to balance the folds.
    order = np.random.default_rng(0).permutation([*counts]).tolist()
    for group in sorted(order, key=lambda group: -counts[group].total()):
        if group not in fold_by_group:
            classes, class_counts = map(list, zip(*counts[group].items()))
            loads = sizes[:, classes] @ class_counts + sizes.sum(1) / (len(labels) + 1)
            fold_by_group[group] = fold = first_fold + int(loads[first_fold:].argmin())
            sizes[fold, classes] += class_counts
    return np.array([fold_by_group[group] for group in groups.tolist()])


def compute_group_weights(groups: np.ndarray) -> np.ndarray:
    """Weigh the images so that each group counts as one."""
    return 1 / np.bincount(groups)[groups]


def balance_classes(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that all classes have the same total, and the overall total stays."""
    totals = np.bincount(labels, weights)
    return weights / totals.clip(1e-12)[labels] * totals.sum() / max(np.count_nonzero(totals), 1)
