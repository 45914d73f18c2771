"""Definitions that the dataset readers share: samples, split names and input checks."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, MissingFileError, UsageError, format_examples

SPLIT_BY_WORD = {
    **dict.fromkeys(('train', 'training'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation', 'dev', 'development'), 'val'),
    # 'eval' may mean either held-out split. As 'test', it affects neither training nor selection.
    **dict.fromkeys(('test', 'testing', 'eval', 'evaluation', 'holdout', 'heldout'), 'test'),
}
_QUALIFIERS = '(?:is|for|in(?!valid)|public|private|data|set|split|image|img|photo|pic|sample)s?'
_SPLIT_NAME = re.compile(f'(?:{_QUALIFIERS})*({"|".join(SPLIT_BY_WORD)})(?:{_QUALIFIERS})*')


class Sample(NamedTuple):
    """An image of the user's dataset. `name` and `label` are in Unicode normal form NFC."""

    name: str  # the path within the dataset, which stays the same when the dataset is moved
    path: str
    label: str
    split: str
    location: str  # the class directory, or 'file:line', for error messages
    cells: tuple[tuple[str, str], ...] = ()  # (header, value) of a table's other columns


def normalize_name(name: str) -> str:
    """Return `name` in NFC, since macOS decomposes accented letters and other systems do not."""
    return unicodedata.normalize('NFC', name)


def parse_split_name(name: str) -> str | None:
    """Return 'test' for 'test_images', 'isTest' or 'test2017', but None for 'test_tube'."""
    match = _SPLIT_NAME.fullmatch(re.sub(r'[\W\d_]', '', name.lower()))
    return SPLIT_BY_WORD[match[1]] if match else None


def check_split(split: str, splits: Sequence[str] = ('train', 'test')) -> str:
    """Return `split` if it is one of `splits`, and raise otherwise."""
    if split not in splits:
        raise UsageError(f'split must be {" or ".join(map(repr, splits))}, got {split!r}.')
    return split


def read_text_lines(path: Path) -> list[str]:
    """Read a UTF-8 file with any line ending, and with or without a byte-order mark."""
    try:
        return path.read_text(encoding='utf-8-sig').split('\n')
    except UnicodeDecodeError as error:
        raise DataError(
            f'{path} is not UTF-8 text. Save it as UTF-8 or "CSV UTF-8"; unpack an archive.'
        ) from error


def make_missing_error(missing: Sequence[tuple[str, str]], image_count: int) -> MissingFileError:
    """Build the error for (location, path) pairs, which names the first few and counts them all."""
    lines = [f'{location}: the image {path} does not exist.' for location, path in missing]
    examples = format_examples(lines, '\n  ', limit=5)
    return MissingFileError(f'Missing images ({len(lines):,} of {image_count:,}):\n  {examples}')


def get_inner_datasets(dataset: dict) -> list[dict]:
    """Return the configs of the datasets inside any wrappers, such as `ConcatDataset`."""
    children = [dataset['dataset']] if 'dataset' in dataset else dataset.get('datasets', ())
    return [inner for child in children for inner in get_inner_datasets(child)] or [dataset]
