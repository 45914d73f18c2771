"""Estimates of accuracy with confidence intervals, from held-out images that come in groups."""

from typing import NamedTuple

import numpy as np

from ..datasets.groups import balance_classes
from ..proportions import Z_SCORE, compute_effective_count, compute_wilson_interval


class AccuracyEstimate(NamedTuple):
    """The accuracy and the mean of the classes' accuracies, in percent, with 95% intervals."""

    accuracy: float
    accuracy_interval: tuple[float, float]
    balanced_accuracy: float
    balanced_accuracy_interval: tuple[float, float]


def _estimate_proportion(
    is_right: np.ndarray, weights: np.ndarray, scenes: np.ndarray, groups: np.ndarray
) -> tuple[float, tuple[float, float]]:
    """Return a weighted mean and Wilson's interval, for the effective number of observations."""
    fractions = weights / weights.sum()
    mean = float((fractions @ is_right).clip(0, 1))
    count = compute_effective_count(np.bincount(scenes, fractions))
    # Errors that cluster in a group, such as a site, are fewer observations still.
    variance = np.square(np.bincount(groups, fractions * (is_right - mean))).sum()
    group_count = len(np.unique(groups))
    if group_count == 1:
        count = 1
    elif variance > 1e-12 and group_count < len(np.unique(scenes)):
        from scipy.special import stdtrit  # slow to import

        # The variance of a few groups is itself uncertain, hence Student's t.
        inflation = (
            (stdtrit(group_count - 1, 0.975) / Z_SCORE) ** 2 * group_count / (group_count - 1)
        )
        count = min(count, mean * (1 - mean) / (variance * inflation))
    low, high = (100 * compute_wilson_interval(mean, count)).tolist()
    return round(100 * mean, 2), (round(low, 2), round(high, 2))


def estimate_accuracy(
    predictions: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    scenes: np.ndarray,
    groups: np.ndarray,
) -> AccuracyEstimate:
    """Score held-out predictions, given each image's weight, near-duplicate scene and group."""
    is_right = predictions == labels
    return AccuracyEstimate(
        *_estimate_proportion(is_right, weights, scenes, groups),
        *_estimate_proportion(is_right, balance_classes(weights, labels), scenes, groups),
    )
