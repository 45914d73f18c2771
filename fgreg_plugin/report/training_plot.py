"""Plots a run's curves and the ACAD paper's Figs. 3, 8 and 9 in one figure."""

import io
import math
from functools import partial
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..engine.diagnostics.history import Curves, History

ALPHA_LABELS = {'a1': 'a1 (features)', 'a2': 'a2 (weight)', 'a3': 'a3 (gradient)'}
BAND_COLORS = {(0, 100): '#e3eef7', (5, 95): '#c0daee', (25, 75): '#85b6dc'}


def _draw_lines(axes: Axes, curves: Curves) -> None:
    for name, points in sorted(curves.items()):
        label, marker = ALPHA_LABELS.get(name, name), 'o' if len(points) < 20 else ''
        axes.plot(*zip(*points.items()), label=label, marker=marker, markersize=3)


def _draw_bands(axes: Axes, curves: Curves) -> None:
    for (low, high), color in BAND_COLORS.items():
        lows, highs = (list(curves[f'drop_p{p}'].values()) for p in (low, high))
        style: dict = {'color': color, 'label': f'{low}-{high}%'}
        axes.fill_between(list(curves['drop_mean']), lows, highs, **style)
    _draw_lines(axes, {'mean': curves['drop_mean']})


def _make_panels(history: History) -> list[tuple[str, str, Any]]:
    """Return (title, x label, drawing function) for each group of curves that was logged."""
    training, validation = history.training, history.validation
    val_unit = 'Epoch' if history.is_by_epoch else 'Step'
    return [
        (title, x_label, partial(draw, curves=matches))
        for title, x_label, curves, keys, draw in (
            ('Training loss', 'Step', training, ['loss'], _draw_lines),
            ('Training accuracy (%)', 'Step', training, ['accuracy'], _draw_lines),
            ('Validation loss', val_unit, validation, ['loss'], _draw_lines),
            ('Validation accuracy (%)', val_unit, validation, ['accuracy'], _draw_lines),
            ("The adversarial probe's accuracy (%)", val_unit, validation, ['probe/'], _draw_lines),
            ("ACAD's characteristic weights", 'Step', training, ALPHA_LABELS, _draw_lines),
            ("ACAD's drop probabilities", 'Step', training, ['drop_mean', 'drop_p'], _draw_bands),
            ("The classifier's features", 'Step', training, ['features_'], _draw_lines),
            ("The classifier's weight", 'Step', training, ['weight_'], _draw_lines),
        )
        if (matches := {n: c for n, c in curves.items() if any(key in n for key in keys)})
    ]


@matplotlib.rc_context({'text.parse_math': False})
def render_training_plot(history: History, file_format: str) -> bytes:
    panels = _make_panels(history)
    columns = 2 if len(panels) in (2, 4) else 3
    rows = max(math.ceil(len(panels) / columns), 1)
    figure = Figure(figsize=(4.4 * columns, 3.1 * rows), layout='constrained')
    for number, (title, x_label, draw) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel=x_label)
        draw(axes)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.spines[['top', 'right']].set_visible(False)
        axes.legend(edgecolor='none', fontsize='small')
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=110)
    return buffer.getvalue()
