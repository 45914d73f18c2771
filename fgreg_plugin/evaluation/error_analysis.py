"""Confusion counts, per-class accuracy and calibration on clean images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from ..errors import check_finite

CALIBRATION_BINS = 15


class Outcome(NamedTuple):
    label: int
    prediction: int
    score: float  # of the predicted class
    label_score: float
    path: str | None
    sample_index: int | None  # in the dataset


class CalibrationBin(NamedTuple):
    upper_edge: float
    image_count: int
    mean_score: float
    accuracy: float


class ErrorReport:
    """The errors of one evaluation. Accuracies are in percent, and scores in [0, 1].

    Attributes:
        confusion: The number of images with each (label, prediction).
        class_sizes: The number of images of each class that has any.
        misclassified: The misclassified images, in descending order of score.
    """

    def __init__(self, outcomes: Sequence[Outcome], classes: Sequence[str]) -> None:
        self.outcomes, self.classes = outcomes, classes
        self.confusion = Counter((outcome.label, outcome.prediction) for outcome in outcomes)
        self.class_sizes = Counter(outcome.label for outcome in outcomes)
        errors = (outcome for outcome in outcomes if outcome.label != outcome.prediction)
        self.misclassified = sorted(errors, key=lambda outcome: -outcome.score)

    @property
    def class_accuracy(self) -> dict[int, float]:
        sizes = sorted(self.class_sizes.items())
        return {label: 100 * self.confusion[label, label] / size for label, size in sizes}

    @property
    def mean_class_accuracy(self) -> float:
        return fmean(self.class_accuracy.values())

    @property
    def confused_pairs(self) -> list[tuple[int, int]]:
        """Class pairs, sorted by their errors in both directions; each in its commoner one."""
        count = self.confusion
        pairs = [(a, b) for a, b in sorted(count) if (count[a, b], b) > (count[b, a], a)]
        return sorted(pairs, key=lambda pair: -count[pair] - count[pair[::-1]])

    @property
    def calibration(self) -> list[CalibrationBin]:
        bins = defaultdict(list)
        for outcome in self.outcomes:
            bins[min(int(outcome.score * CALIBRATION_BINS), CALIBRATION_BINS - 1)].append(outcome)
        return [
            CalibrationBin(
                (index + 1) / CALIBRATION_BINS,
                len(members),
                fmean(outcome.score for outcome in members),
                100 * fmean(outcome.label == outcome.prediction for outcome in members),
            )
            for index, members in sorted(bins.items())
        ]

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (Guo et al., 2017), in percentage points."""
        gaps = (b.image_count * abs(b.accuracy - 100 * b.mean_score) for b in self.calibration)
        return sum(gaps) / len(self.outcomes)


@METRICS.register_module()
class ErrorAnalysis(BaseMetric):
    """Log the mean per-class accuracy and the expected calibration error."""

    default_prefix = 'errors'
    report: ErrorReport | None = None  # of the last evaluation, in the main process

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            scores, label = sample['pred_score'].cpu(), int(sample['gt_label'])
            check_finite(scores)
            top, self._class_count = int(scores.argmax()), len(scores)
            source = sample.get('img_path'), sample.get('sample_idx')
            self.results.append((label, top, float(scores[top]), float(scores[label]), *source))

    def compute_metrics(self, results: list[tuple]) -> dict[str, float]:
        classes = (self.dataset_meta or {}).get('classes') or range(self._class_count)
        self.report = ErrorReport([Outcome(*row) for row in results], list(map(str, classes)))
        return {
            'mean_class_accuracy': self.report.mean_class_accuracy,
            'calibration_error': self.report.calibration_error,
        }
