"""From image files to a table and a page of predictions, with any backend. It imports no torch."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from .errors import DataError, MissingFileError, escape_text
from .files import STANDALONE, check_output_path
from .images.image_files import list_images
from .report.spreadsheet import write_csv, write_rows
from .runtime.prediction import Backend, Prediction, PredictionOptions, generate_predictions

type PathLike = str | os.PathLike


class PredictionSummary(NamedTuple):
    image_count: int
    errors: list[str]  # one for each image that has no prediction


def to_list(value: Any) -> list:
    """Return the items of an argument that may also be a single item, or None."""
    is_single = isinstance(value, str) or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_single else list(value)


def find_images(sources: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the given files, and the images at any depth in the given directories."""
    names = [os.path.expanduser(source) for source in to_list(sources)]
    paths: list[str] = []
    for name in names:
        if not os.path.exists(name):
            raise MissingFileError(f'{name} does not exist.')
        images, others = list_images(name) if os.path.isdir(name) else ([name], [])
        paths += images
        if others:
            note = f'Skipped {len(others)} paths that are not input images, such as {others[0]}'
            print(escape_text(note), file=sys.stderr)
    if not paths:
        raise DataError(f'There are no images in {", ".join(names)}.')
    return paths


def _format_header(top_k: int) -> list[str]:
    suffixes = ['', *(f'_{rank}' for rank in range(2, top_k + 1))]
    ranked = [name + suffix for suffix in suffixes for name in ('label', 'score')]
    return ['path', *ranked, 'error', 'ood_score', 'status']


def _format_row(prediction: Prediction, top_k: int) -> list[str]:
    path, labels, scores, error = prediction
    cells = [cell for label, score in zip(labels, scores) for cell in (label, f'{score:.6f}')]
    ood_score = '' if prediction.ood_score is None else f'{prediction.ood_score:.6f}'
    return [path, *(cells or [''] * 2 * top_k), error or '', ood_score, prediction.status or '']


def classify_files(
    open_backend: Callable[[], Backend],
    images: PathLike | Iterable[PathLike],
    output_path: PathLike | TextIO,
    report_path: PathLike | None,
    options: PredictionOptions,
) -> PredictionSummary:
    """Do the work of `predict_files`. The paths are checked before the backend is opened."""
    paths = find_images(images)
    is_terminal = not isinstance(output_path, str | os.PathLike) and output_path.isatty()
    if isinstance(output_path, str | os.PathLike):
        check_output_path(output_path := Path(output_path).expanduser(), 'output_path', ('.csv',))
    if report_path is not None:
        check_output_path(report_path := Path(report_path).expanduser(), 'report_path', ('.html',))
    backend = open_backend()
    calibration = backend.calibration
    if calibration and math.isinf(calibration.get_score_threshold(options.precision)):
        reason = f'the held-out images do not support a precision of {options.precision}'
        print(f'No answer is confident, because {reason}.', file=sys.stderr)
    top_k = min(options.top_k, len(backend.classes))
    errors: list[str] = []
    page_predictions: list[Prediction] = []

    def generate_rows(predictions: Iterable[Prediction]) -> Iterator[list[str]]:
        yield _format_header(top_k)
        for prediction in predictions:
            yield _format_row(prediction, top_k)
            if prediction.error:
                errors.append(prediction.error)
            if report_path:
                page_predictions.append(prediction)

    predictions = generate_predictions(backend, paths, options)
    # On a terminal, the rows themselves show the progress.
    with tqdm(predictions, 'Predicting', len(paths), False, disable=is_terminal or None) as bar:
        rows = generate_rows(bar)
        if isinstance(output_path, Path):
            write_csv(output_path, rows, 'utf-8', STANDALONE)  # a BOM would join `path`
        else:
            write_rows(output_path, (map(escape_text, r) for r in rows) if is_terminal else rows)
    if report_path:
        from .report.prediction_page import write_prediction_page  # imports Jinja

        write_prediction_page(page_predictions, report_path, backend.loader)
    return PredictionSummary(len(paths), errors)
