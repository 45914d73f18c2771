"""Formats a study's tables, and writes them as Markdown, LaTeX and CSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..files import write_output
from ..studies.plan import METRIC_SPECS
from ..studies.summary import SIGNIFICANCE_LEVEL, Cell, Summary
from .spreadsheet import write_csv

MAX_SETTING_COLUMNS = 4
CSV_COLUMNS = [
    *('table', 'setting', 'method', 'figure', 'seeds'),
    *('mean', 'std', 'p_value', 'published', 'values', 'trusted'),
]
SIGNIFICANCE_MARKS = {1: '†', -1: '‡', 0: ''}
LATEX_ESCAPES = {
    **{character: '\\' + character for character in '&%$#_{}'},
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '±': r'$\pm$',
    '†': r'$^\dagger$',
    '‡': r'$^\ddagger$',
}


class FormattedTable(NamedTuple):
    """A table as text. Its first row holds the headings."""

    title: str
    rows: list[list[str]]
    caption: str


def format_cell(cell: Cell, metric: str) -> str:
    """Format the mean ± deviation, the significance mark and the published value in brackets."""
    digits = METRIC_SPECS[metric].digits
    text = '-' if cell.mean is None else f'{cell.mean:.{digits}f}'
    if cell.std or (cell.std == 0 and METRIC_SPECS[metric].has_t_test):
        text += f' ± {cell.std:.{digits}f}'
    published = '' if cell.published is None else f' [{cell.published:.{digits}f}]'
    return text + SIGNIFICANCE_MARKS[cell.significant_sign] + published


def _format_table(summary: Summary, title: str, columns: dict[str, tuple]) -> FormattedTable:
    """Format one table. `columns` maps each heading to its setting and metric."""
    methods = list(next(iter(summary.table.entries.values())))
    rows, all_cells = [['Method', 'Seeds', *columns]], []
    for method in methods:
        cells = [(summary.cells[setting, method, name], name) for setting, name in columns.values()]
        counts = sorted({len(cell.values) for cell, _ in cells} - {0}) or [0]
        rows.append([method, '/'.join(map(str, counts)), *(format_cell(*cell) for cell in cells)])
        all_cells += [cell for cell, _ in cells]
    legend = []
    if any(cell.std is not None for cell in all_cells):
        legend.append('Mean ± standard deviation over seeds.')
    if any(cell.p_value is not None for cell in all_cells):
        legend.append(f"† above, ‡ below the first row (Welch's t-test, p < {SIGNIFICANCE_LEVEL}).")
    if any(cell.published is not None for cell in all_cells):
        legend += ['In brackets: published, not measured here.', summary.table.note]
    return FormattedTable(title, rows, ' '.join(filter(None, [*legend, *summary.notes])))


def format_tables(summaries: Sequence[Summary]) -> Iterator[FormattedTable]:
    for summary in summaries:
        title, metrics = summary.table.title, summary.table.metrics
        settings = list(summary.table.entries)
        if len(metrics) == 1 and len(settings) > 1:
            for start in range(0, len(settings), MAX_SETTING_COLUMNS):
                group = settings[start : start + MAX_SETTING_COLUMNS]
                yield _format_table(summary, title, {name: (name, metrics[0]) for name in group})
            continue
        for setting in settings:
            # An attack that does not apply, such as JSMA on large images, gets no column.
            filled = {
                name
                for (cell_setting, _, name), cell in summary.cells.items()
                if cell_setting == setting and (cell.values or cell.published is not None)
            }
            names = [name for name in metrics if name in filled] or metrics
            columns = {METRIC_SPECS[name].heading: (setting, name) for name in names}
            yield _format_table(summary, f'{title}: {setting}' if setting else title, columns)


def render_markdown(table: FormattedTable) -> str:
    """Render the title, rows and caption, with any markup in them escaped."""

    def escape(value: str) -> str:  # an underscore inside a word is not markup
        value = ' '.join(value.split())
        return re.sub(r'[\\`*|&~$]|<(?! )|\](?=\()|(?<![^\W_])_|_(?![^\W_])', r'\\\g<0>', value)

    rows = [[escape(value) for value in row] for row in table.rows]
    rows.insert(1, ['---', *['---:'] * (len(rows[0]) - 1)])
    body = '\n'.join(f'| {" | ".join(row)} |' for row in rows)
    return f'### {escape(table.title)}\n\n{body}\n\n{escape(table.caption)}'.rstrip() + '\n'


def _render_latex(table: FormattedTable) -> str:
    def escape(value: str) -> str:
        return ' '.join(value.split()).translate(str.maketrans(LATEX_ESCAPES))

    # The braces keep a name that starts with [ or * from being read as an option of \\.
    heading, *rows = ('{}' + ' & '.join(map(escape, row)) + r' \\' for row in table.rows)
    lines = [
        r'\begin{table}',
        r'\centering',
        rf'\caption{{{escape(f"{table.title}. {table.caption}".rstrip())}}}',
        rf'\begin{{tabular}}{{l{"r" * (len(table.rows[0]) - 1)}}}',
        *(r'\hline', heading, r'\hline', *rows, r'\hline'),
        r'\end{tabular}',
        r'\end{table}',
    ]
    return '\n'.join(lines) + '\n'


def _make_csv_rows(summaries: Sequence[Summary]) -> Iterator[list]:
    yield CSV_COLUMNS
    for summary in summaries:
        for (setting, method, metric), cell in summary.cells.items():
            names = summary.table.title, setting, method, METRIC_SPECS[metric].heading
            statistics = cell.mean, cell.std, cell.p_value, cell.published
            values = ' '.join(f'{value:.6g}' for value in cell.values)
            yield [*names, len(cell.values), *statistics, values, cell.trusted]


def write_tables(summaries: Sequence[Summary], directory: Path) -> None:
    """Write tables.md, tables.tex and tables.csv."""
    tables = list(format_tables(summaries))
    for name, render in (('tables.md', render_markdown), ('tables.tex', _render_latex)):
        text = '\n'.join(map(render, tables))
        write_output(directory / name, text.encode(errors='backslashreplace'))
    write_csv(directory / 'tables.csv', _make_csv_rows(summaries))
