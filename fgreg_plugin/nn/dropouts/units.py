"""Regularizers that drop units, channels or weights independently, each at its own rate."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UsageError
from ..base import apply_dropout
from .base import BernoulliDropout, Regulariser, Scheduled, check_fraction, register_as

GUIDED_BIN_COUNT = 100
CLUSTER_DESCRIPTORS = ('f', 'dL/dx', 'W', 'dL/dW')
LLOYD_STEPS = 10
WEAKEST_RATE, STRONGEST_RATE = 0.8, 0.2


@register_as('Dropout')
class Dropout(BernoulliDropout):
    """Drop each unit of each sample independently (Hinton et al., 2012)."""

    def __init__(self, *, rate: float = 0.5, rescale: bool = True) -> None:
        super().__init__(rescale)
        self.rate = check_fraction('rate', rate)

    def rates(self, x: Tensor) -> Tensor:
        return x.new_full(x.shape, self.rate)


@register_as('SpatialDropout')
class SpatialDropout(Dropout):
    """Drop whole channels (Tompson et al., 2015)."""

    needs_maps = True

    def rates(self, x: Tensor) -> Tensor:
        return super().rates(x[:, :, :1, :1])


@register_as('CrossmapDropout')
class CrossmapDropout(Dropout):
    """Drop the same positions in every channel (Poernomo and Kang, 2018)."""

    needs_maps = True

    def rates(self, x: Tensor) -> Tensor:
        return super().rates(x[:, :1])


@register_as('LateDropout')
class LateDropout(Dropout, Scheduled):
    """Drop units from the fraction `start_at` of training on (Liu et al., 2023)."""

    def __init__(self, *, rate: float = 0.5, start_at: float = 1 / 6, rescale: bool = True) -> None:
        super().__init__(rate=rate, rescale=rescale)
        self.start_at = check_fraction('start_at', start_at)

    def rates(self, x: Tensor) -> Tensor:
        return super().rates(x) * (self.progress >= self.start_at)


@register_as('BiasedDropout')
class BiasedDropout(BernoulliDropout):
    """Drop each sample's stronger half of the units less often (Poernomo and Kang, 2018)."""

    def __init__(
        self, *, strong_rate: float = 0.3, weak_rate: float = 0.7, rescale: bool = True
    ) -> None:
        super().__init__(rescale)
        self.strong_rate = check_fraction('strong_rate', strong_rate)
        self.weak_rate = check_fraction('weak_rate', weak_rate)

    def rates(self, x: Tensor) -> Tensor:
        # Ranks, not the median: after a ReLU many units tie at zero.
        units = x.flatten(1).abs()
        strong_indices = units.topk(units.shape[1] // 2, sorted=False).indices
        rates = torch.full_like(units, self.weak_rate).scatter(1, strong_indices, self.strong_rate)
        return rates.reshape(x.shape)


@register_as('RDrop')
class RDrop(Dropout):
    """Drop units, and penalize the disagreement of two passes over a batch (Liang et al., 2021).

    Args:
        path: The path of its module. Only the layers from there on need the second pass.
        rate: The drop rate.
        weight: The factor alpha of the disagreement.
        reduction: 'mean' over the batch, like the cross-entropy. 'sum', as in the authors' code,
            multiplies `weight` by the batch size: at 64, the model underfits.
    """

    def __init__(
        self, path: str, *, rate: float = 0.5, weight: float = 0.3, reduction: str = 'mean'
    ) -> None:
        super().__init__(rate=rate)
        if reduction not in ('sum', 'mean'):
            raise UsageError(f"reduction must be 'sum' or 'mean', got {reduction!r}.")
        self.path, self.weight, self.reduction = path, weight, reduction

    def disagreement(self, first: Tensor, second: Tensor) -> Tensor:
        """Compute alpha * (KL(P1 || P2) + KL(P2 || P1)) / 2 from two passes' logits."""
        first, second = first.float().log_softmax(1), second.float().log_softmax(1)
        both_kls = ((first.exp() - second.exp()) * (first - second)).sum(1)
        return self.weight / 2 * (both_kls.sum() if self.reduction == 'sum' else both_kls.mean())


@register_as('GuidedDropout')
class GuidedDropout(Scheduled):
    """Drop channels according to a learned strength (Keshari et al., 2019, in its DR form).

    Channels of the most frequent strength are never dropped. The strengths apply at inference too.

    Args:
        channels: The channel count of its input.
        schedule: Pairs of a fraction of training, and the rate from there on.
        rescale: Whether to divide kept units by 1 - rate.
    """

    def __init__(
        self,
        channels: int,
        *,
        schedule: Sequence[Sequence[float]] = ((0.2, 0.2), (0.5, 0.15), (0.75, 0.1)),
        rescale: bool = False,
    ) -> None:
        super().__init__()
        self.schedule = sorted([check_fraction('schedule', n) for n in pair] for pair in schedule)
        self.rescale = rescale
        self.strength = nn.Parameter(torch.rand(channels))

    def rates(self) -> Tensor:
        rate = torch.zeros_like(self.progress)
        for start, later_rate in self.schedule:
            rate = torch.where(self.progress >= start, later_rate, rate)
        magnitude = self.strength.detach().abs()
        bins = (GUIDED_BIN_COUNT * magnitude / magnitude.max()).floor()
        counts = (bins[:, None] == torch.arange(GUIDED_BIN_COUNT + 1, device=rate.device)).sum(0)
        return rate * (bins != counts.argmax())

    def forward(self, x: Tensor) -> Tensor:
        factors: Tensor = self.strength
        if x.shape[1] != len(factors):
            raise UsageError(f'GuidedDropout got {x.shape[1]} channels. Set channels to that.')
        if self.training:
            factors = apply_dropout(factors, self.rates(), rescale=self.rescale)
        return x * factors.to(x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def compute_cluster_rates(descriptors: Tensor, clusters: int) -> Tensor:
    """Compute a drop rate for each row that decreases with its cluster's strength (Algorithm 1)."""
    points = descriptors / descriptors.abs().max().clamp_min(torch.finfo().tiny)
    strengths = points.abs().sum(1)
    ranks = torch.linspace(0, len(points) - 1, clusters, device=points.device).round().long()
    centers = points[strengths.argsort(stable=True)[ranks]]
    labels = torch.arange(clusters, device=points.device)[:, None]
    for _ in range(LLOYD_STEPS):
        nearest = (centers.square().sum(1) - 2 * points @ centers.T).argmin(1)
        members = (nearest == labels).float()
        sizes = members.sum(1, keepdim=True)
        centers = torch.where(sizes > 0, members @ points / sizes, centers)
    strength = (members @ strengths / sizes[:, 0])[nearest]
    low, high = strength.aminmax()
    fraction = torch.where(high > low, (strength - low) / (high - low), 0.5)
    return WEAKEST_RATE + (STRONGEST_RATE - WEAKEST_RATE) * fraction


@register_as('ClusterDropout')
class ClusterDropout(Regulariser):
    """Drop a linear layer's inputs at rates given by clustering (Wen et al., 2019, Eqs. 1-3).

    If all descriptors are of the weight, it masks the weight in place of the features.

    Args:
        module: The linear layer.
        descriptors: Any of `CLUSTER_DESCRIPTORS`, whose rates are averaged. Gradients are those of
            this process's previous batch.
        clusters: The number of clusters.
        rescale: Whether to divide kept units by 1 - rate.
    """

    gradient_of_features: Tensor
    gradient_of_weight: Tensor

    def __init__(
        self,
        module: nn.Module,
        *,
        descriptors: Sequence[str] = ('f',),
        clusters: int = 10,
        rescale: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Linear):
            raise UsageError(f'ClusterDropout needs a Linear layer, not {type(module).__name__}.')
        if not descriptors or not set(descriptors) <= set(CLUSTER_DESCRIPTORS):
            raise UsageError(f'descriptors must be in {CLUSTER_DESCRIPTORS}: {descriptors!r}.')
        if clusters < 1:
            raise UsageError(f'clusters must be positive, got {clusters}.')
        self.descriptors, self.clusters, self.rescale = tuple(descriptors), clusters, rescale
        self.register_buffer('gradient_of_features', torch.zeros(module.in_features))
        self.register_buffer('gradient_of_weight', torch.zeros_like(module.weight))

    def register_hooks(self, module: nn.Module, side: str) -> None:
        if side != 'before':
            raise UsageError("ClusterDropout acts on a layer's input: attach it with before=.")
        module.register_forward_hook(self._recompute_output)

    @torch.no_grad()
    def rates(self, features: Tensor, weight: Tensor) -> Tensor:
        descriptors = {
            'f': features.flatten(0, -2).float().mean(0)[:, None],
            'dL/dx': self.gradient_of_features[:, None],
            'W': weight.T,
            'dL/dW': self.gradient_of_weight.T,
        }
        with torch.autocast(features.device.type, enabled=False):
            selected = [descriptors[name] for name in self.descriptors]
            return torch.stack(
                [compute_cluster_rates(rows, self.clusters) for rows in selected]
            ).mean(0)

    def _recompute_output(self, linear: nn.Linear, inputs: tuple, output: Tensor) -> Tensor:
        if not self.training:
            return output
        features, weight = inputs[0], linear.weight
        rates = self.rates(features, weight)
        if 'dL/dx' in self.descriptors:
            features = _record_gradient(features, self.gradient_of_features)
        if 'dL/dW' in self.descriptors:
            weight = _record_gradient(weight, self.gradient_of_weight)
        if set(self.descriptors) <= {'W', 'dL/dW'}:
            weight = apply_dropout(weight, rates.expand_as(weight), rescale=self.rescale)
        else:
            features = apply_dropout(features, rates.expand_as(features), rescale=self.rescale)
        return F.linear(features, weight, linear.bias)


def _record_gradient(values: Tensor, buffer: Tensor) -> Tensor:
    """Return a copy of `values` whose gradient, averaged over leading axes, goes to `buffer`."""

    def store_gradient(gradient: Tensor) -> None:
        mean = gradient.detach().float().reshape(-1, *buffer.shape).mean(0)
        buffer.copy_(torch.where(mean.isfinite().all(), mean, buffer))  # AMP can overflow

    tracked = values.clone().requires_grad_()
    tracked.register_hook(store_gradient)
    return tracked
