"""CSV output in which no file or class name is evaluated as a formula."""

import codecs
import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..files import open_output


def _escape_cell(cell: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate with a quote. Signed numbers are exempt."""
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors='backslashreplace').decode()  # a file name that is not UTF-8
    cell = cell.replace('\r', '\\r')  # Python 3.12 leaves it unquoted, which starts a new row
    is_formula = cell.lstrip().startswith(('=', '+', '-', '@'))
    return f"'{cell}" if is_formula and not re.fullmatch(r'[+-][\d.]+', cell) else cell


def write_rows(file: Any, rows: Iterable[Iterable]) -> None:
    csv.writer(file, lineterminator='\n').writerows(map(_escape_cell, row) for row in rows)


def write_csv(
    path: Path, rows: Iterable[Iterable], encoding: str = 'utf-8-sig', marker: str = ''
) -> None:
    """Stream `rows` to `path` atomically. Excel needs the byte-order mark to detect UTF-8."""
    with open_output(path, marker) as file:
        write_rows(codecs.getwriter(encoding)(file), rows)
