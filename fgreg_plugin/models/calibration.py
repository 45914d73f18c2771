"""Fits a model's temperature and its `Calibration` on held-out groups of images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import CheckpointError, UsageError
from ..files import make_paths_relative
from ..proportions import compute_effective_count, compute_wilson_interval
from ..runtime.calibration import Calibration, EmbeddingIndex

CHECKPOINT_KEY = 'calibration'
LABEL_NOISE = 0.05  # the assumed fraction of labels that are drawn at random
MAX_FIT_IMAGES = 10_000  # for the temperature
MAX_REFERENCES = 8192
MAX_RANK = 256
SHRINKAGE = 0.3  # of the within-class covariance, towards a multiple of the identity
FOLD_COUNT = 5
KNOWN_FRACTION = 0.95  # of held-out images, which stay below the threshold for 'unknown'
BOUND_Z_SCORE = 1.28  # a one-sided bound at 90%
PRIOR_RATIO = 5  # the calibrated scores count as this many times the held-out observations,
MAX_PRIOR_COUNT = 300  # and as at most this many
MAX_THRESHOLDS = 1000


def fit_temperature(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> float:
    """Return the temperature T for which `softmax(logits / T)` is calibrated.

    Args:
        logits: Held-out logits, of shape (N, K).
        labels: The given labels, of which a few may be wrong.
        weights: The weight of each image. One of weight 0 is ignored.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import softmax

    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.asarray(weights) > 0))
    logits, labels, weights = (
        np.asarray(x)[rows[:MAX_FIT_IMAGES]] for x in (logits, labels, weights)
    )
    logits, weights = logits.astype(np.float64), weights.astype(np.float64)
    if not len(logits) or not (spread := logits.std(1).mean()):
        return 1.0
    count = compute_effective_count(weights)

    def compute_loss(log_temperature: float) -> float:
        scores = softmax(logits / (spread * np.exp(log_temperature)), 1)
        label_scores = scores[np.arange(len(labels)), labels]
        likelihoods = (1 - LABEL_NOISE) * label_scores + LABEL_NOISE / logits.shape[1]
        # A prior of one error keeps the temperature above 0 when every image is right.
        error_rate = np.average(1 - scores.max(1), weights=weights) + np.finfo(float).tiny
        return -count * np.average(np.log(likelihoods), weights=weights) - np.log(error_rate)

    result = minimize_scalar(compute_loss, bounds=(-5, 5), method='bounded')
    return float(spread * np.exp(result.x))


def _fit_index(
    embeddings: np.ndarray, labels: np.ndarray, weights: np.ndarray, channels: np.ndarray
) -> EmbeddingIndex:
    """Whiten the shrunk within-class covariance, in the leading principal components."""
    from sklearn.utils.extmath import randomized_svd

    embeddings = embeddings[:, channels].astype(np.float32)
    weights = (weights / weights.sum()).astype(np.float32)
    mean = weights @ embeddings
    std = np.sqrt(weights @ np.square(embeddings - mean))
    std += 0.01 * std.mean() or 1  # a constant channel, such as a dead ReLU, has none
    standardized = (embeddings - mean) / std
    class_sums = np.zeros((labels.max() + 1, len(mean)), np.float32)
    np.add.at(class_sums, labels, standardized * weights[:, None])
    class_means = class_sums[labels] / np.bincount(labels, weights)[labels, None].astype(np.float32)
    root_weights = np.sqrt(weights)[:, None]
    deviations = (standardized - class_means) * root_weights

    rank = min(MAX_RANK, *embeddings.shape)
    components = randomized_svd(standardized * root_weights, rank, n_iter=2, random_state=0)[2].T
    projected = deviations @ components
    variances, rotation = np.linalg.eigh(projected.T @ projected)
    total_variance = float(np.square(deviations).sum())
    residual_variance = max(total_variance - variances.sum(), 0) / max(len(mean) - rank, 1)
    floor = SHRINKAGE * max(total_variance / len(mean), 0.01)  # 0 with one image in each class
    basis_std = np.sqrt((1 - SHRINKAGE) * variances.clip(0) + floor)
    residual_std = float(np.sqrt((1 - SHRINKAGE) * residual_variance + floor))
    basis = (components @ rotation).astype(np.float16).astype(np.float32)  # as it is stored

    whitened = standardized @ basis / basis_std
    peaks = np.abs(whitened).max(1, keepdims=True).clip(1e-12)
    references = np.round(127 * whitened / peaks).astype(np.int8)
    norms = np.linalg.norm(whitened, axis=1)
    return EmbeddingIndex(channels, mean, std, basis, basis_std, residual_std, references, norms)


def _sample_references(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the indices of at most `MAX_REFERENCES` images, taken from each class in turn."""
    indices = np.flatnonzero(weights > 0)
    # Sorting by these keys samples in proportion to the weights, so a burst counts as one image.
    keys = np.random.default_rng(0).exponential(size=len(indices)) / weights[indices]
    indices = indices[np.lexsort((keys, labels[indices]))]
    ranks = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
    return np.sort(indices[np.argsort(ranks, kind='stable')[:MAX_REFERENCES]])


def _compute_precision_curve(
    scores: np.ndarray,
    is_right: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    prior_ratio: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending score thresholds, and Wilson's lower bound on the precision at each.

    The calibrated scores serve as a prior. On a few dozen groups alone, one error would decide
    between most answers being confident and none.
    """
    order = np.argsort(-scores)
    scores, is_right, weights, groups = (x[order] for x in (scores, is_right, weights, groups))
    total = weights.cumsum()
    observed, expected = ((weights * values).cumsum() / total for values in (is_right, scores))
    # Kish's effective count, in which the images of a group make one observation together.
    observed_count = total**2 / (weights * np.bincount(groups, weights)[groups]).cumsum()
    prior_count = min(prior_ratio * observed_count.max(initial=0), MAX_PRIOR_COUNT)
    count = observed_count + prior_count
    precision = (observed_count * observed + prior_count * expected) / count
    bounds, _ = compute_wilson_interval(precision, count, BOUND_Z_SCORE)
    thresholds, last_indices = np.unique(scores[::-1], return_index=True)  # ties pass together
    bounds = bounds[::-1][last_indices]
    indices = np.flatnonzero(bounds == np.maximum.accumulate(bounds))
    indices = indices[:: -max(-(-len(indices) // MAX_THRESHOLDS), 1)][::-1]
    return thresholds[indices], bounds[indices]


def fit_calibration(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike,
    groups: ArrayLike,
    embeddings: ArrayLike,
    names: Sequence[str],
    is_held_out: ArrayLike | None = None,
    channels: slice = slice(None),
    is_calibrated: bool = True,
) -> Calibration:
    """Index the training images, and set the thresholds of the status on held-out groups.

    Args:
        logits: Of shape (N, K), from models that did not train on the image's group, and already
            divided by the temperature.
        labels: The given label of each image.
        weights: The weight of each image. One of weight 0 is ignored.
        groups: The group ID of each image. Near duplicates share one.
        embeddings: Of shape (N, n), as `extract_features` gives them.
        names: The path of each image within the dataset. Absolute ones are made relative.
        is_held_out: Which rows of `logits` are valid; by default all.
        channels: The part of the embedding that images are compared by. Of a vision transformer's
            tokens, the last class token separates unknown classes best.
        is_calibrated: False if `logits` have no fitted temperature, as after fine-tuning. The
            thresholds then rest on the observed errors alone.
    """
    from scipy.special import softmax  # slow to import

    labels, weights = np.asarray(labels), np.asarray(weights).astype(np.float64)
    logits, embeddings = np.asarray(logits), np.asarray(embeddings)
    channel_indices = np.arange(embeddings.shape[1], dtype=np.int32)[channels]
    groups = np.unique(np.asarray(groups), return_inverse=True)[1]
    is_query = (weights > 0) & (True if is_held_out is None else np.asarray(is_held_out, bool))
    if not (np.isfinite(logits[is_query]).all() and np.isfinite(embeddings).all()):
        raise UsageError('`logits` and `embeddings` must be finite. Training may have diverged.')
    references = _sample_references(labels, weights)

    # An index fits its own references too well, so each query is scored without its fold.
    folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLD_COUNT
    ood_scores = np.full(len(labels), np.nan)
    for fold in np.unique(folds[is_query]):
        if len(others := references[folds[references] != fold]):
            index = _fit_index(embeddings[others], labels[others], weights[others], channel_indices)
            is_in_fold = is_query & (folds == fold)
            ood_scores[is_in_fold] = index.compute_ood_scores(embeddings[is_in_fold])
    is_scored, ood_threshold = ~np.isnan(ood_scores), np.inf
    if is_scored.any():
        ood_threshold = np.quantile(
            ood_scores[is_scored], KNOWN_FRACTION, weights=weights[is_scored], method='inverted_cdf'
        )

    is_known = ood_scores <= ood_threshold
    # A group from a CSV column, such as a site, holds independent images of several classes.
    observations = np.unique(groups * logits.shape[1] + labels, return_inverse=True)[1]
    curve = _compute_precision_curve(
        softmax(logits[is_known].astype(np.float32), 1).max(1),
        logits[is_known].argmax(1) == labels[is_known],
        weights[is_known],
        observations[is_known],
        PRIOR_RATIO if is_calibrated else 0,
    )
    relative_names = make_paths_relative(names)
    return Calibration(
        _fit_index(
            embeddings[references], labels[references], weights[references], channel_indices
        ),
        [relative_names[names[i]] for i in references],
        labels[references].astype(np.int32),
        observations[references].astype(np.int32),
        float(ood_threshold),
        *curve,
    )


def serialize_calibration(calibration: Calibration) -> dict[str, Any]:
    """Return the value of a checkpoint's 'calibration' key, which loads with `weights_only`."""
    return {
        key: torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value
        for key, value in calibration.serialize().items()
    }


def read_calibration(checkpoint: Mapping[str, Any]) -> Calibration | None:
    """Return the calibration in a checkpoint's content, or None if it has none."""
    if (stored := checkpoint.get(CHECKPOINT_KEY)) is None:
        return None
    try:
        return Calibration.deserialize(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The checkpoint's calibration cannot be read: {error}") from error
