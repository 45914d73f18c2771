"""Plots of a robustness report, as SVG text."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..robustness.records import RobustnessReport


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.5), layout='constrained').subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[['top', 'right']].set_visible(False)
    return axes


def _render_svg(axes: Axes) -> str:
    buffer = io.StringIO()
    cast(Figure, axes.figure).savefig(buffer, format='svg', metadata={'Date': None})
    return buffer.getvalue()


def _plot_curves(x_label: str, curves: dict[str, dict[float, float]], clean: float) -> Axes:
    axes = _create_axes(x_label, 'Accuracy (%)')
    for name, points in curves.items():
        style: dict = {'color': 'black', 'linewidth': 2.2} if name == 'reliable' else {}
        x, y = zip(*sorted(({0.0: clean} | points).items()))
        # A solid line to a single point would suggest accuracies that were not measured.
        line = '-' if len(points) > 1 else ':'
        axes.plot(x, y, marker='o', markersize=4, linestyle=line, label=name, **style)
    axes.set_ylim(-2, 102)
    axes.legend(frameon=False)
    return axes


def render_plots(report: RobustnessReport) -> Iterator[tuple[str, str]]:
    """Yield (caption, SVG) pairs."""
    attacks: dict[str, dict[float, float]] = defaultdict(dict)
    corruptions: dict[str, dict[float, float]] = defaultdict(dict)
    for result in report.figures:
        if result.ball:
            attacks[result.name][float(np.mean(result.ball.eps))] = result.accuracy
        elif result.protocol == 'corruptions':
            corruptions[result.options['corruption']][result.options['severity']] = result.accuracy

    label = f'eps ({report.ball.norm}, pixel units)'
    yield 'Accuracy against eps', _render_svg(_plot_curves(label, attacks, report.clean_accuracy))
    radii = [image.radius for image in report.images if image.radius is not None]
    if report.rho_adv and report.rho_adv.mean is not None:
        label = f'Smallest FGSM radius that changes the class ({report.rho_adv.units})'
        axes = _create_axes(label, 'Images')
        axes.hist(radii, bins=30)
        axes.axvline(report.rho_adv.mean, color='black', linestyle='--', label='rho_adv')
        axes.legend(frameon=False)
        yield 'The distribution behind rho_adv', _render_svg(axes)
    if corruptions:
        axes = _plot_curves('Severity', corruptions, report.clean_accuracy)
        yield 'Accuracy against corruption', _render_svg(axes)
