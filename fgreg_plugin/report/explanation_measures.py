"""Writes the measures of explanations over a dataset as JSON, plots and an HTML page."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..evaluation.explanations.measures import SCORE_FRACTIONS, Estimate
from ..explain.saliency import DELETED_FRACTIONS
from ..files import make_paths_relative, write_output
from .pages import write_page

FORMAT_VERSION = 1
ESTIMATE_KEYS = ('mean', 'margin', 'images')
MAP_TITLES = {'grad_cam': 'Grad-CAM', 'sps': 'SPS regions'}
MAP_LABELS = {
    'deletion/{}/salient': 'deletion area, most salient first (%)',
    'deletion/{}/random': 'deletion area, random order (%)',
    'deletion/{}/gain': 'random minus salient (above 0 is good)',
    'boxes/{}/best': 'best cell in the box (%)',
    'boxes/{}/top_k': 'top-k cells in the box (%)',
    'boxes/{}/chance': 'all cells in the box (%)',
}
LABELS = {
    'regions/needed': "Regions for 99% of the true class's score",
    'regions/needed_positive': 'The same, without the regions against that class',
    'regions/total': 'Regions in an image',
    'regions/left_out': 'Left out, as the score is not positive (%)',
} | {
    key.format(name): f'{title}: {label}'
    for name, title in MAP_TITLES.items()
    for key, label in MAP_LABELS.items()
}
Results = Sequence[dict[str, Estimate]]


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ''
    return f'{estimate.mean:.2f}' + (f' ± {estimate.margin:.2f}' if estimate.margin else '')


def format_measure_rows(results: Results) -> list[list[str]]:
    """Return rows of a label, the largest image count, and each model's mean and interval."""
    return [
        [label, str(max(counts)), *(_format_estimate(model.get(key)) for model in results)]
        for key, label in LABELS.items()
        if (counts := [model[key].image_count for model in results if key in model])
    ]


def _render_plot(
    results: Results, fractions: tuple, styles: dict[str, str], **labels: str
) -> bytes:
    """Render a PNG with one color per model. `styles` maps a curve's key to its line style."""
    figure = Figure(figsize=(5.2, 3.6), layout='constrained')
    axes = figure.add_subplot(**labels)
    axes.spines[['top', 'right']].set_visible(False)
    for index, model in enumerate(results):
        for key, style in styles.items():
            if key in model:
                label = None if style == '--' else f'Model {index + 1}'
                x = [100 * fraction for fraction in fractions]
                axes.plot(x, model[key].mean, style, color=f'C{index}', label=label)
    axes.set_ylim(0)
    axes.legend(frameon=False)
    figure.savefig(buffer := io.BytesIO(), format='png', dpi=130)
    return buffer.getvalue()


def _render_plots(results: Results) -> Iterator[tuple[str, bytes]]:
    measured = {key for model in results for key in model}
    if 'regions/needed/curve' in measured:
        labels = {'xlabel': "Share of the true class's score (%)", 'ylabel': 'Regions needed'}
        yield (
            'regions',
            _render_plot(results, SCORE_FRACTIONS, {'regions/needed/curve': '-'}, **labels),
        )
    for name, title in MAP_TITLES.items():
        styles = {f'deletion/{name}/salient/curve': '-', f'deletion/{name}/random/curve': '--'}
        if measured & styles.keys():
            labels = {
                'title': f'{title} (dashed: random order)',
                'xlabel': 'Cells deleted (%)',
                'ylabel': 'Probability of the true class (%)',
            }
            yield f'deletion_{name}', _render_plot(results, DELETED_FRACTIONS, styles, **labels)


def _remove_absolute_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_absolute_paths(item) for item in value]
    return make_paths_relative([str(value)])[str(value)] if isinstance(value, str | Path) else value


def write_measures(names: Sequence[str], results: Results, directory: Path, options: dict) -> None:
    models = [
        {
            'checkpoint': name,
            'figures': {k: dict(zip(ESTIMATE_KEYS, v)) for k, v in model.items()},
        }
        for name, model in zip(names, results)
    ]
    x_values = {'score_shares': SCORE_FRACTIONS, 'deleted_shares': DELETED_FRACTIONS}
    record = {'format_version': FORMAT_VERSION, **x_values, 'models': models}
    text = json.dumps(_remove_absolute_paths(options) | record, default=repr)
    write_output(directory / 'measures.json', text.encode())
    plots = dict(_render_plots(results))
    for name, png in plots.items():
        write_output(directory / f'{name}.png', png)
    write_page(
        directory / 'index.html',
        'measures',
        columns=['', 'Images', *(f'Model {index + 1}' for index in range(len(names)))],
        models=[(name, to_hex(f'C{index}')) for index, name in enumerate(names)],
        rows=format_measure_rows(results),
        plots={name: base64.b64encode(png).decode() for name, png in plots.items()},
    )
