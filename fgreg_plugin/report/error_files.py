"""Writes an error analysis as CSV tables and one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..evaluation.error_analysis import CALIBRATION_BINS, ErrorReport, Outcome
from ..evaluation.nearest_images import NearestImages
from ..files import is_own_output, make_paths_relative
from .pages import write_page
from .spreadsheet import write_csv
from .thumbnails import encode_thumbnails

MAX_PAGE_ROWS = 25
MAX_PAGE_CLASSES = 50
MAX_PAGE_PAIRS = 10
MAX_PAGE_IMAGES = 60
PAIR_EXAMPLE_COUNT = 3
MAX_MATRIX_CLASSES = 1000  # the dense matrix is quadratic; the other tables hold the same counts


class PairSide(NamedTuple):
    """One class of a confused pair, with images mistaken for the other, and right ones."""

    label: int
    other_label: int
    wrong: list[Outcome]
    right: list[Outcome]


def format_summary(report: ErrorReport) -> str:
    return (
        f'{len(report.misclassified)} of {len(report.outcomes)} images are wrong. Mean class '
        f'accuracy is {report.mean_class_accuracy:.1f}%, and the calibration error is '
        f'{report.calibration_error:.1f} points.'
    )


def make_pair_rows(report: ErrorReport) -> Iterator[tuple]:
    yield 'label', 'prediction', 'images', 'the_other_way'
    for a, b in report.confused_pairs:
        yield report.classes[a], report.classes[b], report.confusion[a, b], report.confusion[b, a]


def _make_class_rows(report: ErrorReport) -> Iterator[tuple]:
    yield 'label', 'images', 'correct', 'accuracy'
    for label, accuracy in sorted(report.class_accuracy.items(), key=lambda item: item[1]):
        counts = report.class_sizes[label], report.confusion[label, label]
        yield report.classes[label], *counts, f'{accuracy:.2f}'


def _make_calibration_rows(report: ErrorReport) -> Iterator[tuple]:
    yield 'score_from', 'score_to', 'images', 'mean_score', 'accuracy'
    for edge, image_count, score, accuracy in report.calibration:
        edges = f'{edge - 1 / CALIBRATION_BINS:.3f}', f'{edge:.3f}'
        yield *edges, image_count, f'{score:.4f}', f'{accuracy:.2f}'


def _make_image_rows(report: ErrorReport) -> Iterator[tuple]:
    yield 'index', 'path', 'label', 'prediction', 'score', 'label_score'
    paths = make_paths_relative(outcome.path or '' for outcome in report.outcomes)
    for label, prediction, score, label_score, path, index in report.misclassified:
        names = paths[path or ''], report.classes[label], report.classes[prediction]
        yield index, *names, f'{score:.6f}', f'{label_score:.6f}'


def _make_matrix_rows(report: ErrorReport) -> Iterator[tuple]:
    yield 'label', *report.classes
    matrix = [[0] * len(report.classes) for _ in report.classes]
    for (label, prediction), count in report.confusion.items():
        matrix[label][prediction] = count
    yield from ((name, *counts) for name, counts in zip(report.classes, matrix))


TABLES = {
    'confused_pairs.csv': ('Most confused pairs', make_pair_rows),
    'per_class.csv': ('Accuracy (%) of each class, lowest first', _make_class_rows),
    'calibration.csv': ('Calibration: accuracy (%) by top score', _make_calibration_rows),
    'wrong_images.csv': ('Wrong images, most confident first', _make_image_rows),
}


def _select_pair_examples(report: ErrorReport) -> list[list[PairSide]]:
    """Return both sides of each of the most confused pairs, with their highest-scoring images."""
    examples: dict[tuple[int, int], list[Outcome]] = defaultdict(list)
    for outcome in sorted(report.outcomes, key=lambda outcome: -outcome.score):
        if outcome.path and len(examples[outcome.label, outcome.prediction]) < PAIR_EXAMPLE_COUNT:
            examples[outcome.label, outcome.prediction].append(outcome)
    return [
        [PairSide(a, b, examples[a, b], examples[a, a]) for a, b in (pair, pair[::-1])]
        for pair in report.confused_pairs[:MAX_PAGE_PAIRS]
        if examples[pair]
    ]


def write_error_report(
    report: ErrorReport,
    directory: Path,
    title: str,
    *,
    nearest_images: Mapping[Outcome, NearestImages] | None = None,
    loader: Mapping | None = None,
) -> None:
    """Write errors.html and its CSV files.

    Args:
        report: The outcomes of a test.
        directory: The output directory.
        title: The checkpoint's path.
        nearest_images: Those of the first `MAX_PAGE_IMAGES` errors; None without a calibration.
        loader: The first transform of the model's pipeline, which decodes the thumbnails.
    """
    matrix_path, tables = directory / 'confusion_matrix.csv', {}
    if has_matrix_file := len(report.classes) <= MAX_MATRIX_CLASSES:
        write_csv(matrix_path, _make_matrix_rows(report))
    elif matrix_path.exists() and is_own_output(matrix_path):  # from another model's report
        matrix_path.unlink()
    for name, (caption, make_rows) in TABLES.items():
        write_csv(directory / name, rows := list(make_rows(report)))
        tables[name] = caption, rows[0], rows[1 : 1 + MAX_PAGE_ROWS], len(rows) - 1
    # With many classes, the page's matrix shows those of the most confused pairs.
    confused_labels = [label for pair in report.confused_pairs for label in pair]
    labels = dict.fromkeys([*confused_labels, *range(len(report.classes))])

    pairs = _select_pair_examples(report)
    errors = [outcome for outcome in report.misclassified[:MAX_PAGE_IMAGES] if outcome.path]
    examples = [outcome for pair in pairs for side in pair for outcome in side.wrong + side.right]
    training_images = {image for item in (nearest_images or {}).values() for image in chain(*item)}
    files = [outcome.path for outcome in errors + examples] + [i.file for i in training_images]
    write_page(
        directory / 'errors.html',
        'errors',
        title=make_paths_relative([str(title)])[str(title)],
        summary=format_summary(report),
        report=report,
        labels=sorted(islice(labels, MAX_PAGE_CLASSES)),
        has_matrix_file=has_matrix_file,
        tables=tables,
        pairs=pairs,
        errors=errors,
        nearest_images=nearest_images,
        missing_count=sum(image.file is None for image in training_images),
        paths=make_paths_relative(outcome.path or '' for outcome in report.outcomes),
        thumbnails=encode_thumbnails(files, loader),
    )
