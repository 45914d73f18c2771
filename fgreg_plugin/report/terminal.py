"""Prints tables and reports to the terminal."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..errors import escape_text
from ..evaluation.error_analysis import ErrorReport
from ..robustness.records import RobustnessReport
from . import error_files, formatting


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence], numeric: Sequence[int] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        justify: Any = 'right' if index in numeric else 'left'
        table.add_column(escape_text(column), justify=justify, overflow='fold')
    for row in rows:
        table.add_row(*(escape_text(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # a log or a pipe has no width to wrap at
        console.width = 200
    console.print(table)


def print_robustness_report(report: RobustnessReport) -> None:
    print_table(*formatting.make_attack_table(report))
    if corruptions := formatting.make_corruption_rows(report):
        print(formatting.CORRUPTION_CAPTION)
        print_table(['Corruption', *'12345'], corruptions, numeric=range(1, 6))
    for note in formatting.format_notes(report):
        print(note)
    if report.checks:
        rows = ((check.name, check.status, check.detail) for check in report.checks)
        print_table(['Masking check', 'Result', 'Evidence'], rows)
    print(formatting.format_headline(report))
    print(report.verdict)


def print_error_report(report: ErrorReport) -> None:
    if report.misclassified:
        rows = islice(error_files.make_pair_rows(report), 1, 6)
        print_table(['Label', 'Mistaken for', 'Images', 'The other way'], rows, numeric=(2, 3))
    print(error_files.format_summary(report))
