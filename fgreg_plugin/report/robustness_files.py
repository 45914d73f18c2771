"""Writes a robustness report as JSON, CSV and a self-contained HTML page."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from ..attacks.ball import Ball
from ..files import make_paths_relative, write_output
from ..robustness import records
from ..robustness.records import AccuracyResult, RobustnessReport
from . import formatting
from .pages import write_page
from .plots import render_plots
from .spreadsheet import write_csv

FORMAT_VERSION = 1
LIBRARIES = ('fgreg_plugin', 'torch', 'torchvision', 'adversarial-robustness-toolbox')
JSON_KEYS = {
    Ball: 'eps norm',
    AccuracyResult: 'key name protocol accuracy interval ball reliable_accuracy note options',
    records.MaskingCheck: 'name flagged detail undermines_reliable tested',
    records.MinimalRadius: 'mean mean_in_pixels units never_changed',
    RobustnessReport: 'clean_accuracy robust_accuracy ball num_images verdict trusted figures '
    'checks rho_adv settings',
}


def _to_json_value(value: Any) -> Any:
    """Convert records to dicts, and absolute paths to relative ones."""
    if type(value) in JSON_KEYS:
        value = records.serialize_fields(value, JSON_KEYS[type(value)])
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    return make_paths_relative([str(value)])[str(value)] if isinstance(value, str | Path) else value


def _generate_rows(report: RobustnessReport, class_names: Mapping[int, str]) -> Iterator[list]:
    keys = [result.key for result in report.figures]
    paths = make_paths_relative(image.path or '' for image in report.images)
    radius_column = ['radius'] if report.rho_adv else []
    yield ['index', 'path', 'label', 'prediction', *keys, 'fooled_by', *radius_column]
    for image in report.images:
        yield [
            image.index,
            *(paths[image.path or ''], class_names[image.label], class_names[image.prediction]),
            *(int(image.is_correct(key)) for key in keys),
            image.fooled_by[report.ball.label],
            *(image.radius for _ in radius_column),
        ]


def write_report(
    report: RobustnessReport,
    folder: str | Path,
    classes: Sequence[str] | None = None,
    **metadata: Any,
) -> None:
    """Write robustness.json, .csv and .html to the directory `folder`, including `metadata`."""
    examples = [image for image in report.images if image.example][: records.MAX_EXAMPLES]
    labels = {label for image in report.images for label in (image.label, image.prediction)}
    labels |= {image.example['prediction'] for image in examples if image.example}
    class_names = {label: str(classes[label] if classes else label) for label in labels}
    metadata, record = _to_json_value(metadata), _to_json_value(report)
    write_page(
        Path(folder, 'robustness.html'),
        'robustness',
        title=metadata.get('checkpoint', 'report'),
        report=report,
        formatting=formatting,
        class_names=class_names,
        plots=[(name, base64.b64encode(x.encode()).decode()) for name, x in render_plots(report)],
        examples=examples,
        settings=json.dumps(
            metadata | record['settings'], indent=2, default=repr, ensure_ascii=False
        ),
    )
    versions = {name: x.version for name in LIBRARIES for x in distributions(name=name)}
    record = {'format_version': FORMAT_VERSION, **metadata, **record, 'versions': versions}
    write_csv(Path(folder, 'robustness.csv'), _generate_rows(report, class_names))
    write_output(
        Path(folder, 'robustness.json'), json.dumps(record, indent=2, default=repr).encode()
    )
