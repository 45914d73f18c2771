"""Reads the benchmarks' annotation files, such as CUB's `id value` tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from .common import read_text_lines

MAX_LINE_LENGTH = 4000


class AnnotationLine(NamedTuple):
    value: str
    location: str  # 'file:line', for error messages


def read_annotation_lines(path: Path) -> list[AnnotationLine]:
    """Return the stripped lines that are not blank."""
    numbered = enumerate(map(str.strip, read_text_lines(path)), 1)
    lines = [AnnotationLine(line, f'{path}:{number}') for number, line in numbered if line]
    for line, location in lines:
        if '\0' in line or len(line) > MAX_LINE_LENGTH:
            raise DataError(
                f'{location}: the line has a NUL byte or exceeds {MAX_LINE_LENGTH} characters; '
                'expected UTF-8 text.'
            )
    if not lines:
        raise DataError(f'{path} is empty.')
    return lines


def read_id_table(path: Path) -> dict[str, AnnotationLine]:
    """Map each line's first word to the rest of the line, which may contain spaces."""
    table: dict[str, AnnotationLine] = {}
    for line, location in read_annotation_lines(path):
        if len(fields := line.split(maxsplit=1)) != 2:
            raise DataError(f'{location}: expected an id, a space and a value, got {line!r}.')
        key = str(int(fields[0])) if fields[0].isdecimal() else fields[0]  # 007 is 7
        if key in table:
            raise DataError(f'{location}: id {fields[0]} is already used at {table[key].location}.')
        table[key] = AnnotationLine(fields[1], location)
    return table


def read_class_table(path: Path) -> dict[int, str]:
    """Map class ids to names, in order of id, from `id name` lines."""
    lines = read_id_table(path).items()
    return dict(sorted((parse_class_id(key, line.location), line.value) for key, line in lines))


def read_path_list(path: Path) -> Iterator[tuple[str, int, str]]:
    """Yield the path, class id and location of each `path id` line."""
    for line, location in read_annotation_lines(path):
        if len(fields := line.replace('\\', '/').rsplit(maxsplit=1)) != 2:
            raise DataError(f'{location}: expected a path, a space and a class id, got {line!r}.')
        yield fields[0], parse_class_id(fields[1], location), location


def parse_class_id(text: str, location: str) -> int:
    if not text.isdecimal():
        raise DataError(f'{location}: expected an integer class id, got {text!r}.')
    return int(text)
