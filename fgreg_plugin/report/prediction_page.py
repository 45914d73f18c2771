"""Writes predictions as one self-contained HTML page, by class and status."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ..files import STANDALONE, make_paths_relative
from ..runtime.calibration import STATUSES, UNKNOWN
from .pages import write_page
from .thumbnails import encode_thumbnails

MAX_THUMBNAILS = 600
MAX_PAGE_CLASSES = 100
MAX_PAGE_ERRORS = 100
UNKNOWN_FRACTION = 0.1  # of `MAX_THUMBNAILS`, which the unknown images get at least


class PredictionRecord(Protocol):
    """The fields of `fgreg_plugin.inference.Prediction` that the page shows."""

    @property
    def path(self) -> str: ...
    @property
    def labels(self) -> Sequence[str]: ...
    @property
    def scores(self) -> Sequence[float]: ...
    @property
    def error(self) -> str | None: ...
    @property
    def ood_score(self) -> float | None: ...
    @property
    def status(self) -> str | None: ...


class Selection(NamedTuple):
    image_count: int
    shown: list[PredictionRecord]


def _select_evenly(predictions: list[PredictionRecord], limit: int) -> Selection:
    """Select from sorted predictions at equal steps, so that the page shows their whole range."""
    indices = np.linspace(0, len(predictions) - 1, min(limit, len(predictions))).round()
    return Selection(len(predictions), [predictions[int(index)] for index in indices])


def write_prediction_page(
    predictions: Iterable[PredictionRecord], path: str | Path, loader: Mapping | None = None
) -> None:
    """Write a page of predictions by class and status, with at most 600 thumbnails.

    Args:
        predictions: The results of `predict`.
        path: The .html file to write.
        loader: The first transform of the model's pipeline, which decodes the thumbnails.
    """
    predictions = list(predictions)
    paths = make_paths_relative(prediction.path for prediction in predictions)
    errors = [p.error.replace(p.path, paths[p.path]) for p in predictions if p.error]
    classified = sorted((p for p in predictions if not p.error), key=lambda p: -p.scores[0])
    unknown = [p for p in classified if p.status == UNKNOWN]
    unknown.sort(key=lambda prediction: -(prediction.ood_score or 0))
    known = [p for p in classified if p.status != UNKNOWN]
    class_sizes = Counter(prediction.labels[0] for prediction in known)
    shown_classes = dict(class_sizes.most_common(MAX_PAGE_CLASSES))
    cells = defaultdict(list)
    for prediction in known:
        if prediction.labels[0] in shown_classes:
            cells[prediction.labels[0], prediction.status].append(prediction)

    # The largest limit for each class and status that keeps the page within its size.
    sizes = np.array([*map(len, cells.values())], int)
    unknown_limit = max(int(UNKNOWN_FRACTION * MAX_THUMBNAILS), MAX_THUMBNAILS - sizes.sum())
    unknown_selection = _select_evenly(unknown, unknown_limit)
    remaining_count = MAX_THUMBNAILS - len(unknown_selection.shown)
    limit = max(n for n in range(MAX_THUMBNAILS + 1) if sizes.clip(max=n).sum() <= remaining_count)
    selections = {key: _select_evenly(members, limit) for key, members in cells.items()}
    files = [p.path for s in (unknown_selection, *selections.values()) for p in s.shown]

    status_counts = Counter(prediction.status for prediction in classified)
    write_page(
        Path(path),
        'predictions',
        STANDALONE,
        image_count=len(classified),
        shown_count=len(files),
        class_count=len(class_sizes),
        class_sizes=shown_classes,
        status_counts={s: status_counts[s] for s in STATUSES if status_counts[s]},
        selections=selections,
        unknown=unknown_selection,
        error_count=len(errors),
        errors=errors[:MAX_PAGE_ERRORS],
        paths=paths,
        thumbnails=encode_thumbnails(files, loader),
    )
