"""The uncertainty of a proportion, such as an accuracy. scipy.stats takes a second to import."""

from statistics import NormalDist
from typing import Any

import numpy as np

Z_SCORE = NormalDist().inv_cdf(0.975)  # a two-sided interval at 95%


def compute_effective_count(weights: np.ndarray) -> float:
    """Return Kish's effective sample size, (sum w)^2 / sum w^2; 0 if every weight is 0."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def compute_wilson_interval(proportion: Any, count: Any, z_score: float = Z_SCORE) -> np.ndarray:
    """Return Wilson's lower and upper bound, as fractions. The arguments may be arrays."""
    proportion, ratio = np.clip(proportion, 0, 1), z_score**2 / count
    margin = np.sqrt(ratio * proportion * (1 - proportion) + ratio**2 / 4)
    low, high = ((proportion + ratio / 2 + offset) / (1 + ratio) for offset in (-margin, margin))
    # At a proportion of 0 or 1, rounding could leave it outside its own interval.
    return np.array([np.clip(low, 0, proportion), np.clip(high, proportion, 1)])
