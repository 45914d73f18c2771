"""Linear classifiers of fixed features (N, n), whose rows have weights (N,)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SHRINKAGE = 0.3
MIN_VARIANCE = 1e-3  # with one image in each class there is none
PROBE_STEPS = 100


class LinearMap(NamedTuple):
    """The weight (K, n) and the bias (K,) of a linear layer."""

    weight: Tensor
    bias: Tensor

    def compute_logits(self, features: Tensor) -> Tensor:
        """Apply the map to the first n columns of `features`."""
        return F.linear(features[:, : self.weight.shape[1]], self.weight, self.bias)

    def pad_inputs(self, before: int, after: int) -> 'LinearMap':
        """Return the same map of a longer vector, whose other entries it ignores."""
        return LinearMap(F.pad(self.weight, (before, after)), self.bias)


def _standardize(
    features: Tensor, weights: Tensor, block_widths: int | Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Center the features, and give each block of columns a mean variance of 1."""
    fractions = weights / weights.sum()
    mean = fractions @ features
    blocks = (fractions @ (features - mean).square()).split(block_widths)
    std = torch.cat([block.mean().expand_as(block) for block in blocks]).sqrt()
    std += 1e-3 * std.mean() + 1e-6  # a dead ReLU is constant
    return (features - mean) / std, mean, std


def _undo_standardization(weight: Tensor, bias: Tensor, mean: Tensor, std: Tensor) -> LinearMap:
    # Softmax ignores a shift of all logits. Without it they are small, and so exact in bf16.
    weight = (weight - weight.mean(0)) / std
    return LinearMap(weight, bias - bias.mean() - weight @ mean)


def _compute_class_means(
    features: Tensor, labels: Tensor, weights: Tensor, class_count: int
) -> Tensor:
    sums = features.new_zeros(class_count, features.shape[1])
    sums.index_add_(0, labels, features * weights[:, None])
    return sums / labels.bincount(weights, class_count).clamp_min(1e-12)[:, None]


def fit_discriminant(
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    class_count: int,
    block_widths: int | Sequence[int] = 1,
) -> LinearMap:
    """Fit linear discriminant analysis with equal priors and a covariance shrunk by `SHRINKAGE`.

    Each block of `block_widths` columns is first brought to the same scale.
    """
    features, mean, std = _standardize(features, weights, block_widths)
    means = _compute_class_means(features, labels, weights, class_count)
    deviations = (features - means[labels]) * (weights / weights.sum()).sqrt()[:, None]
    covariance = deviations.T @ deviations
    variance = covariance.diagonal().mean().clamp_min(MIN_VARIANCE)
    covariance.mul_(1 - SHRINKAGE).diagonal().add_(SHRINKAGE * variance)
    weight = torch.cholesky_solve(means.T, torch.linalg.cholesky(covariance)).T
    bias = -(weight * means).sum(1) / 2
    # A class without images would sit at the centre of the data, and win wherever others are weak.
    bias[labels.bincount(weights, class_count) == 0] = 4 * bias.min()
    return _undo_standardization(weight, bias, mean, std)


@torch.enable_grad()
def fit_probe(features: Tensor, labels: Tensor, weights: Tensor, class_count: int) -> LinearMap:
    """Fit logistic regression on standardized features, with scikit-learn's default penalty."""
    features, mean, std = _standardize(features, weights, 1)
    weight = features.new_zeros(class_count, len(mean), requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=PROBE_STEPS,
        tolerance_grad=1e-4,
        history_size=10,
        line_search_fn='strong_wolfe',
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(F.linear(features, weight, bias), labels, reduction='none')
        loss = (weights @ losses + weight.square().sum() / 2) / weights.sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return _undo_standardization(weight.detach(), bias.detach(), mean, std)


def split_linear_map(
    linear_map: LinearMap, blocks: Sequence[Tensor], labels: Tensor, weights: Tensor
) -> list[LinearMap]:
    """Split a map of concatenated `blocks` into one for each, whose logits add up to the map's.

    Each part gets the bias that discriminant analysis would give it, so it also classifies alone.
    """
    parts = []
    for block, weight in zip(blocks, linear_map.weight.split([b.shape[1] for b in blocks], 1)):
        means = _compute_class_means(block, labels, weights, len(weight))
        parts.append(
            LinearMap(weight, -(weight * (means + weights @ block / weights.sum())).sum(1) / 2)
        )
    remainder = (linear_map.bias - sum(part.bias for part in parts)) / len(parts)
    return [LinearMap(weight, bias + remainder) for weight, bias in parts]
