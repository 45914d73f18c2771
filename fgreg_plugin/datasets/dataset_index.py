"""Indexes the user's dataset: its labelled images, and one table of their classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, MissingFileError, format_examples
from ..images.image_files import NOT_AN_IMAGE, RESERVED, is_reserved_directory, scan_directory
from .common import SPLIT_BY_WORD, Sample, normalize_name, parse_split_name
from .label_file import read_label_file

DEFAULT_WORK_DIRS = 'work_dirs'  # is created among the classes when the data is '.'
LABEL_SUFFIXES = ('.csv', '.tsv', '.txt')


class DatasetIndex(NamedTuple):
    samples: list[Sample]
    classes: list[str]
    skipped_paths: dict[str, list[str]]  # by reason


def read_dataset_index(
    data: str, image_dir: str | None = None, classes: Sequence[str] | None = None
) -> DatasetIndex:
    """Read class directories, a label file, or a directory of label files named for splits."""
    source = Path(data).expanduser()
    if not source.exists():
        raise MissingFileError(f'The data {source} does not exist.')
    samples: list[Sample] = []
    skipped_paths: dict[str, list[str]] = {}
    if label_files := find_label_files(source):
        for file, split in label_files.items():
            samples += read_label_file(file, Path(image_dir or file.parent).expanduser(), split)
        _check_label_spelling(samples)
    else:
        samples, skipped_paths = _read_class_directories(source)
    if not samples:
        raise DataError(
            f'{source} has no labelled image; expected CLASS/IMAGE paths or a label file.'
            + ''.join(f' It has {reason}: {paths[0]}.' for reason, paths in skipped_paths.items())
        )
    samples = _remove_duplicates(samples)
    return DatasetIndex(samples, _build_class_table(samples, classes), skipped_paths)


def find_label_files(source: Path) -> dict[Path, str]:
    """Map each label file at `source` to its split. Return {} for class directories."""
    if not source.is_dir():
        return {source: 'train'}
    files = {
        file: SPLIT_BY_WORD[file.stem.lower()]
        for file in sorted(source.iterdir())
        if file.stem.lower() in SPLIT_BY_WORD and file.suffix.lower() in LABEL_SUFFIXES
    }
    return files if 'train' in files.values() and not _has_split_directories(source) else {}


def _find_split_word(name: str) -> str | None:
    """Return the split that any word of `name` denotes, as in 'seg_train' or 'test_tube'."""
    splits = map(SPLIT_BY_WORD.get, re.findall('[a-z]+', name.lower()))
    return next(filter(None, splits), None) or parse_split_name(name)


def _list_subdirectories(directory: Path) -> list[Path]:
    _, names, _ = next(os.walk(directory), ('', [], []))  # none if it is unreadable
    paths = (directory / name for name in sorted(names) if name != DEFAULT_WORK_DIRS)
    return [path for path in paths if not is_reserved_directory(path)]


def _has_split_directories(root: Path) -> bool:
    """Detect SPLIT/CLASS. A `train` without class directories is a class, as among vehicles."""
    candidates = (p for p in _list_subdirectories(root) if _find_split_word(p.name) == 'train')
    return any(not parse_split_name(c.name) for p in candidates for c in _list_subdirectories(p))


def _read_class_directories(root: Path) -> tuple[list[Sample], dict[str, list[str]]]:
    """Read CLASS/IMAGE, SPLIT/CLASS/IMAGE or CLASS/SPLIT/IMAGE. Also return the skipped paths."""
    class_depth, prefix = int(_has_split_directories(root)), os.path.join(root, '')
    samples, skipped_paths = [], defaultdict[str, list[str]](list)
    for path, reason in scan_directory(str(root)):
        parts = path.removeprefix(prefix).split(os.sep)
        if parts[0] == DEFAULT_WORK_DIRS and reason in (None, NOT_AN_IMAGE):
            skipped_paths[RESERVED] += [] if reason else [prefix + DEFAULT_WORK_DIRS]
        elif reason or len(parts) <= class_depth + 1:
            skipped_paths[reason or 'images outside a class directory'].append(path)
        elif (outer_split := _find_split_word(parts[0]) if class_depth else 'train') is None:
            raise DataError(
                f'{root / parts[0]} is beside a training directory, but is not named train, val '
                'or test. Rename it, or move it out of the data.'
            )
        else:
            # A held-out directory at any depth takes precedence, so that it is never trained on.
            splits = outer_split, *map(parse_split_name, parts[class_depth + 1 : -1])
            split = next((split for split in splits if split in ('val', 'test')), 'train')
            name, label = normalize_name('/'.join(parts)), normalize_name(parts[class_depth])
            location = prefix + os.sep.join(parts[: class_depth + 1])
            samples.append(Sample(name, path, label, split, location))
    _check_split_directories(samples, class_depth)
    parents = _list_subdirectories(root) if class_depth else [root]
    directories = {str(path) for parent in parents for path in _list_subdirectories(parent)}
    unused = directories.difference((s.location for s in samples), *skipped_paths.values())
    skipped_paths['directories without an image'] = sorted(unused)
    return samples, {reason: [*dict.fromkeys(p)] for reason, p in skipped_paths.items() if p}


def _check_split_directories(samples: list[Sample], class_depth: int) -> None:
    """Reject the layouts in which a directory that may be a held-out split would be trained on."""
    locations = {sample.label: sample.location for sample in samples}
    label_splits = set(map(_find_split_word, locations))
    if len(label_splits) > 1 and None not in label_splits:
        raise DataError(
            f'{samples[0].location} is named for a split, not a class. Sort its images into class '
            'directories, or give a label file as `data`.'
        )
    train_parts = ((s.label, s.name.split('/')) for s in samples if s.split == 'train')
    nested = {(label, name) for label, parts in train_parts for name in parts[class_depth + 1 : -1]}
    class_counts = Counter(name for _, name in nested)
    for label, name in sorted(nested):
        # 'test/robin' beside 'robin', or 'test_night' in several classes, unlike one 'test_tube'.
        suspect = label if name in locations else name if class_counts[name] > 1 else ''
        if name != label and _find_split_word(suspect) in ('val', 'test'):
            raise DataError(
                f'{name!r} in {locations[label]} would be trained on, but {suspect!r} may be a '
                f'held-out split. Use SPLIT/CLASS or CLASS/SPLIT with the names train, val and '
                f'test, or rename {suspect!r} if it is not a split.'
            )


def _remove_duplicates(samples: list[Sample]) -> list[Sample]:
    """Keep one sample of each file, and reject conflicting labels, splits and names."""
    by_path: dict[str, Sample] = {}
    by_name: dict[str, Sample] = {}
    for sample in samples:
        first = by_path.setdefault(sample.path, sample)
        if (first.label, first.split) != (sample.label, sample.split):
            raise DataError(
                f'{sample.location}: {sample.name} is {sample.label!r} in {sample.split} here, but '
                f'{first.label!r} in {first.split} at {first.location}.'
            )
        if by_name.setdefault(sample.name, sample).path != sample.path:
            raise DataError(f'Two files are named {sample.name}, in different Unicode forms.')
    return list(by_path.values())


def _check_label_spelling(samples: list[Sample]) -> None:
    """Reject 'Robin' with 'robin', or '07' with '7', as ambiguous. 'A' and 'a' are two classes."""
    by_key: dict[str, Sample] = {}
    for sample in samples:
        label = sample.label
        key = label.lstrip('0') if label.isdecimal() else label.casefold() if label[1:] else label
        if (first := by_key.setdefault(key, sample)).label != label:
            raise DataError(
                f'{sample.location}: the label {label!r} differs only in case or leading zeros '
                f'from {first.label!r} at {first.location}. Make them equal, or rename one.'
            )


def _build_class_table(samples: list[Sample], requested: Sequence[str] | None) -> list[str]:
    if requested is None:
        classes = sorted({s.label for s in samples if s.split == 'train'}, key=_get_natural_key)
    else:
        classes = [normalize_name(str(name)) for name in requested]
    if duplicates := [repr(name) for name, count in Counter(classes).items() if count > 1]:
        raise DataError(f'`classes` has duplicate names: {format_examples(duplicates)}.')
    locations = {sample.label: sample.location for sample in reversed(samples)}
    if unknown := sorted(locations.keys() - classes):
        source = 'the training data' if requested is None else "the config's `classes`"
        names = format_examples([f'{label!r} ({locations[label]})' for label in unknown], limit=20)
        raise DataError(f'{len(unknown)} of the classes are missing from {source}: {names}.')
    if len(classes) < 2:
        raise DataError(
            f'The only class is {classes[0]!r} ({samples[0].location}), and training needs two. If '
            'that directory holds the class directories, give it as `data`.'
        )
    return classes


def _get_natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts 2 before 10, so that labels 0 to K - 1 keep their indices."""
    parts = re.split(r'(\d{1,100})', name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
