"""Reads a label file: a list of `path label` lines, or a table with a header."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError, MissingFileError
from ..images.headers import FORMAT_OF_SUFFIX
from ..images.image_files import has_image_suffix, is_hidden_name
from .common import Sample, make_missing_error, normalize_name, parse_split_name, read_text_lines

# Header names by role, without case, spaces or punctuation. An earlier group takes precedence.
COLUMN_NAMES = {
    'path': (
        'path paths filepath filepaths imagepath imgpath',
        'filename file fname imagename imagefile',
        'image img photo',
        'imageid id',
    ),
    'label': (
        'label labels',
        'classname labelname',
        'class category species breed target',
        'classid labelid categoryid',
    ),
    'split': ('split subset', 'partition datasplit splitname traintest trainortest traintestsplit'),
}
# These headers have other meanings too, so a value must also name a split.
POSSIBLE_SPLIT_HEADERS = ('set', 'dataset', 'usage', 'phase', 'stage', 'mode', 'fold')
BOOLEANS = {
    **dict.fromkeys(('1', '1.0', 'true', 't', 'yes', 'y', 'x'), True),
    **dict.fromkeys(('0', '0.0', 'false', 'f', 'no', 'n', ''), False),
}
DELIMITERS = ',;\t|'
MAX_HEADER_LINE = 20
IMPLICIT_SUFFIXES = ('.jpg', '.jpeg', '.png', '.tif')
# What R, pandas, databases and spreadsheets write for a missing value or an error.
MISSING_VALUE = re.compile(r'|NA|#?N/A|n/a|nan|NaN|null|NULL|#[A-Z/0]+[!?]')
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[-+=@])")  # as in this package's own CSV files
_IMAGE_PATH = f'.+?(?:{"|".join(map(re.escape, FORMAT_OF_SUFFIX))})"?'
_LIST_LINE = re.compile(rf'({_IMAGE_PATH})\s+(.+)', re.IGNORECASE)
_MULTIPLE_FIELDS = re.compile(r'\t|^[-\d.]+([\s,]+[-\d.]+)+$')
_DELIMITED_LINE = re.compile(rf'{_IMAGE_PATH} *([{DELIMITERS}])', re.IGNORECASE)

# 'file:line', path, label, split, and the (header, value) of the other columns
Row = tuple[str, str, str, str, tuple[tuple[str, str], ...]]


def read_label_file(file: Path, image_dir: Path, default_split: str = 'train') -> list[Sample]:
    """Read the samples of `file`, whose paths are relative to `image_dir`."""
    samples, missing = [], []
    for location, raw_path, raw_label, split, cells in _parse_rows(file, default_split):
        name = os.path.normpath(raw_path.replace('\\', '/'))
        # pandas writes 3 as 3.0 once a column has had a missing value.
        label = re.sub(r'^(\d+)\.0+$', r'\1', normalize_name(' '.join(raw_label.split())))
        if not raw_path or MISSING_VALUE.fullmatch(label):
            raise DataError(f'{location}: the row lacks a path or a label.')
        if re.search(r'[\x00-\x1f]', label):
            raise DataError(f'{location}: the label {label!r} has a control character.')
        if is_hidden_name(os.path.basename(name)):
            continue
        if path := _find_image(image_dir, name, location):
            samples.append(Sample(normalize_name(name), path, label, split, location, cells))
        else:
            missing.append((location, os.path.join(image_dir, name)))
    if missing:
        error = make_missing_error(missing, len(missing) + len(samples))
        hint = '' if has_image_suffix(missing[0][1]) else ', and each name with its suffix'
        hint = f'\nGive the directory of the images as `image_dir`{hint}.'
        raise error if samples else MissingFileError(f'{error}{hint}')
    return samples


def _find_image(image_dir: Path, name: str, location: str) -> str | None:
    """Return the file that `name` denotes, in either Unicode form and with or without a suffix."""
    for form in dict.fromkeys((name, normalize_name(name), unicodedata.normalize('NFD', name))):
        if os.path.isfile(path := os.path.join(image_dir, form)):
            return path
        matches = [path + suffix for suffix in IMPLICIT_SUFFIXES if os.path.isfile(path + suffix)]
        if len(matches) > 1:
            raise DataError(f'{location}: {name} could be {" or ".join(matches)}. Add its suffix.')
        if matches:
            return matches[0]
    return None


def _parse_rows(file: Path, split: str) -> Iterator[Row]:
    """Detect the format and parse the rows. A title may precede the header."""
    lines = read_text_lines(file)
    for start, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        if _LIST_LINE.match(line) or _DELIMITED_LINE.match(line):
            break
        for delimiter in DELIMITERS:
            header = [cell.strip(' "') for cell in line.rstrip(f'{delimiter} ').split(delimiter)]
            if _match_columns(header, f'{file}:{start}'):
                return _parse_table(file, lines, start, delimiter, header, split)
        if len(line.split()) == 2 and _match_columns(line.split(), f'{file}:{start}'):
            return _parse_list(file, lines, start, split)
    first_line = next((line for line in lines if line.strip() and not _is_comment(line)), '')
    if (match := _DELIMITED_LINE.match(first_line)) and match[1] != '\t':
        return _parse_table(file, lines, 0, match[1], ['path', 'label'], split)
    return _parse_list(file, lines, 0, split)


def normalize_header(name: str) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r'[\W_]', '', normalize_name(name).lower())


def _match_columns(header: list[str], location: str) -> dict[str, int]:
    """Map each role to its column index. Return {} if `header` lacks a path or a label column."""
    names, matches = list(map(normalize_header, header)), {}
    for role, groups in COLUMN_NAMES.items():
        by_group = ([i for i, name in enumerate(names) if name in g.split()] for g in groups)
        if indices := next(filter(None, by_group), None):
            matches[role] = indices
    if not {'path', 'label'} <= matches.keys():
        return {}
    return {role: _select_column(role, matches[role], header, location) for role in matches}


def _select_column(role: str, indices: list[int], header: list[str], location: str) -> int:
    if len(indices) > 1:
        raise DataError(
            f'{location}: the {role} could be column {header[indices[0]]!r} or '
            f'{header[indices[1]]!r}. Name exactly one column "{role}".'
        )
    return indices[0]


def _parse_table(
    file: Path, lines: list[str], start: int, delimiter: str, header: list[str], split: str
) -> Iterator[Row]:
    text = io.StringIO('\n'.join(lines[start:]))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, location = {}, f'{file}:{start + 1}'
    try:
        for row in reader:
            cells = [_FORMULA_ESCAPE.sub('', cell.strip()) for cell in row] + [''] * len(header)
            if any(cells[len(header) :]):
                raise DataError(
                    f'{location}: more than {len(header)} fields. Quote a field that contains '
                    f'{delimiter!r}, and name the columns "path" and "label" in a header.'
                )
            if any(cells) and not _is_comment(delimiter.join(row)):
                rows[location] = cells
            location = f'{file}:{start + reader.line_num + 1}'
    except csv.Error as error:
        raise DataError(f'{location}: invalid CSV, perhaps an unclosed quote: {error}.') from error
    columns = _match_columns(header, f'{file}:{start}')
    split_columns = _find_split_columns(header, [*rows.values()], columns, f'{file}:{start}')
    used_indices = {*columns.values(), *split_columns}
    for location, cells in rows.items():
        row_split = _parse_split(header, cells, split_columns, split, location)
        others = tuple((name, cells[i]) for i, name in enumerate(header) if i not in used_indices)
        yield location, cells[columns['path']], cells[columns['label']], row_split, others


def _find_split_columns(
    header: list[str], rows: list[list[str]], columns: dict[str, int], location: str
) -> dict[int, str | None]:
    """Map the column of split names to None, or each Boolean column to the split that it marks.

    Any other column is ignored, so one that is missed here has its test images trained on.
    """
    if 'split' in columns:
        return {columns['split']: None}
    name_columns, flag_columns = [], dict[int, str | None]()
    for index in sorted(set(range(len(header))) - set(columns.values())):
        name, values = normalize_header(header[index]), {row[index].lower() for row in rows}
        splits = set(filter(None, map(parse_split_name, values)))
        has_booleans = any(value in BOOLEANS for value in values if value)
        if len(splits) > (0 if name in POSSIBLE_SPLIT_HEADERS else 1):
            name_columns.append(index)
        elif (split := parse_split_name(name)) and (name[:2] == 'is' or has_booleans):
            flag_columns[index] = split
    if name_columns:
        return {_select_column('split', name_columns, header, location): None}
    if [normalize_header(header[index]) for index in flag_columns] == ['valid']:
        raise DataError(
            f'{location}: the column "valid" may mark usable images or the validation split. '
            'Rename it to "usable" or "is_val".'
        )
    return flag_columns


def _parse_split(
    header: list[str], cells: list[str], columns: dict[int, str | None], default: str, location: str
) -> str:
    """Return a row's split from the columns that `_find_split_columns` found."""
    splits = set()
    for index, marked_split in columns.items():
        cell = cells[index]
        value = BOOLEANS.get(cell.lower()) if marked_split else parse_split_name(cell)
        if value is None:
            raise DataError(
                f'{location}: the split is {cell!r} in column {header[index]!r}; expected '
                f'{"true or false" if marked_split else "train, val or test"}. Rename the '
                'column, or add one named "split", if this is not the split.'
            )
        if value:
            splits.add(marked_split or str(value))
    if len(splits) > 1:
        raise DataError(f'{location}: the row is marked as {" and ".join(sorted(splits))}.')
    if not splits and default == 'train' and 'train' in columns.values():
        return 'test'  # as in CUB's `is_training_image`
    return splits.pop() if splits else default


def _parse_list(file: Path, lines: list[str], start: int, split: str) -> Iterator[Row]:
    """Split each line after the image's suffix, so that both path and label may contain spaces."""
    for line_number, line in enumerate(map(str.strip, lines[start:]), start + 1):
        if not line or _is_comment(line):
            continue
        match = _LIST_LINE.fullmatch(line)
        if not match or _MULTIPLE_FIELDS.search(match[2]) or _LIST_LINE.match(match[2]):
            raise DataError(
                f"{file}:{line_number}: expected an image's path and one label, got {line!r}. A "
                'table needs a header with the columns "path" and "label".'
            )
        yield f'{file}:{line_number}', match[1].strip('"'), match[2].strip('"'), split, ()


def _is_comment(line: str) -> bool:
    return line.startswith('# ')
