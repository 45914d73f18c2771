"""Several copies of SPS's mid-level branch, which train together on cached tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_RANK = 256
WHITENING_POWER = 0.25  # 0.5 whitens fully, and 0 not at all
EIGENVALUE_FLOOR = 0.05  # as a fraction of the mean


class _PooledResponse(torch.autograd.Function):
    """Each filter's largest response (B, F) to the tokens (B, T, C), for filters (F, C).

    Only the winning token has a gradient, so the backward pass takes 1/T of a dense one.
    """

    @staticmethod
    def forward(context: Any, tokens: Tensor, filters: Tensor) -> Tensor:
        # As an image with channels last: its pooling is vectorized, unlike `max` with indices.
        responses = F.linear(tokens, filters)[:, :, None].permute(0, 3, 1, 2)
        maxima, winners = F.max_pool2d(responses, (tokens.shape[1], 1), return_indices=True)
        context.save_for_backward(tokens, winners.flatten(1))
        return maxima.flatten(1).float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        tokens, winners = context.saved_tensors
        offsets = torch.arange(len(tokens), device=tokens.device)[:, None] * tokens.shape[1]
        return None, F.embedding_bag(
            (winners + offsets).T, tokens.flatten(0, 1), per_sample_weights=gradient.T, mode='sum'
        )


class MidEnsemble(nn.Module):
    """`copy_count` mid-level branches as one wide layer, so that one pass trains every fold's.

    The filters are learnt in the tokens' leading principal components, partly whitened. That saves
    work, and keeps a background that fills most images from dominating them.
    """

    token_mean: Tensor
    projection: Tensor

    def __init__(self, copy_count: int, channels: int, class_count: int) -> None:
        super().__init__()
        rank = min(channels, MAX_RANK)
        self.register_buffer('token_mean', torch.zeros(channels))
        self.register_buffer('projection', torch.eye(channels, rank))
        self.conv = nn.Linear(rank, copy_count * channels)
        self.fc_weight = nn.Parameter(torch.empty(copy_count, channels, class_count))
        self.fc_bias = nn.Parameter(torch.zeros(copy_count, 1, class_count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.conv.reset_parameters()
        nn.init.normal_(self.fc_weight, std=0.3 / self.fc_weight.shape[1] ** 0.5)

    def fit_projection(self, tokens: Tensor) -> None:
        """Set the principal components from a sample of tokens (N, C) on the CPU."""
        centered = tokens - tokens.mean(0)
        variances, components = torch.linalg.eigh(centered.T @ centered / len(tokens))
        rank = self.projection.shape[1]
        variances = variances[-rank:].clamp_min(0)
        scales = (variances + EIGENVALUE_FLOOR * variances.mean() + 1e-12) ** -WHITENING_POWER
        scales /= (variances * scales.square()).mean().sqrt() + 1e-6
        self.token_mean.copy_(tokens.mean(0))
        self.projection.copy_(components[:, -rank:] * scales)

    def compute_features(self, tokens: Tensor) -> Tensor:
        """Compute f^m of SPS's Eq. 1 for each copy, (copies, B, C), from tokens (B, T, C)."""
        tokens = F.linear(tokens, self.projection.T, -self.token_mean @ self.projection).float()
        features = (_PooledResponse.apply(tokens, self.conv.weight) + self.conv.bias).relu()
        return features.unflatten(1, (len(self.fc_weight), -1)).transpose(0, 1)

    def compute_loss(self, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Compute the cross-entropy of features (..., copies, B, C), by weights (copies, B)."""
        log_scores = (features @ self.fc_weight + self.fc_bias).float().log_softmax(-1)
        indices = labels[:, None].expand(*log_scores.shape[:-1], 1)
        return -(log_scores.gather(-1, indices)[..., 0] * weights).mean()

    def compute_filters(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the weight (C, C) and the bias (C,) of one copy's 1x1 convolution."""
        count = len(self.fc_weight)
        weight = self.conv.weight.chunk(count)[index] @ self.projection.T
        return weight, self.conv.bias.chunk(count)[index] - weight @ self.token_mean
