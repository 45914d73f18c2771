"""Regularizers that use the spatial structure of feature maps (B, C, H, W)."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UsageError
from ..base import draw_keep_mask
from .base import BernoulliDropout, Regulariser, Scheduled, check_fraction, register_as

POWER_METHOD_SQUARINGS = 12
# Frequency dropout: the bounds of sigma, and the fraction of unfiltered channels.
FILTERS = {'gaussian': (0.2, 1, 0.4), 'laplacian': (0.2, 3, 0.5), 'gabor': (1e-6, 1, 0.8)}
IDENTITY = np.pad([[1.0]], 1)


def _draw_event(chance: float, like: Tensor) -> Tensor:
    """Draw one boolean for the whole batch on the device of `like`, without a host read."""
    return ~draw_keep_mask(torch.full((), chance, device=like.device))


def _compute_peak(maps: Tensor) -> Tensor:
    return maps.amax((2, 3), keepdim=True)


def _select_channel(values: Tensor, index: Tensor) -> Tensor:
    """Select channel `index[b]` of each sample b, keeping the channel axis."""
    return values[torch.arange(len(values), device=values.device), index][:, None]


@register_as('ADL')
class ADL(Regulariser):
    """Erase the most salient region, or weight positions by salience (Choe and Shim, 2019).

    Args:
        threshold: Positions at or above this fraction of the peak are erased.
        chance: The fraction of batches on which it erases.
    """

    needs_maps = True

    def __init__(self, *, threshold: float = 0.9, chance: float = 0.75) -> None:
        super().__init__()
        self.threshold = check_fraction('threshold', threshold, allow_one=True)
        self.chance = check_fraction('chance', chance, allow_one=True)

    def perturb(self, x: Tensor) -> Tensor:
        attention = x.mean(1, keepdim=True)
        is_kept = attention < self.threshold * _compute_peak(attention)
        return x * torch.where(_draw_event(self.chance, x), is_kept, attention.sigmoid())


@register_as('FocusedDropout')
class FocusedDropout(Regulariser):
    """On some batches, keep only the strongest channel's active region (Liu et al., 2022).

    Args:
        chance: The fraction of batches on which it acts.
        threshold: Bounds of the fraction of the peak that a position must exceed.
        extra_decay: Weight decay added on those batches, as a term of the loss.
    """

    needs_maps = True
    is_active: Tensor

    def __init__(
        self,
        *,
        chance: float = 0.1,
        threshold: Sequence[float] = (0.3, 0.6),
        extra_decay: float = 5e-4,
    ) -> None:
        super().__init__()
        self.chance = check_fraction('chance', chance, allow_one=True)
        self.low, self.high = sorted(check_fraction('threshold', bound) for bound in threshold)
        self.extra_decay = extra_decay
        self.register_buffer('is_active', torch.tensor(False), persistent=False)

    def perturb(self, x: Tensor) -> Tensor:
        self.is_active.copy_(_draw_event(self.chance, x))
        reference = _select_channel(x.detach(), x.mean((2, 3)).argmax(1))
        threshold = torch.empty(len(x), 1, 1, 1, device=x.device).uniform_(self.low, self.high)
        return x * ((reference > threshold * _compute_peak(reference)) | ~self.is_active)

    def penalty(self, parameters: Iterable[Tensor]) -> Tensor:
        squares = [weight.square().sum() for weight in parameters if weight.requires_grad]
        return self.is_active * (self.extra_decay / 2) * torch.stack(squares).sum()


@register_as('ChannelDropBlock')
class ChannelDropBlock(Regulariser):
    """Drop a random channel and the channels most similar to it (Ding et al., 2021).

    Args:
        metric: 'max_activation' (distance between peaks) or 'bilinear_pooling' (cosine).
        rate: The fraction of channels to drop; by default the authors' for that metric.
    """

    needs_maps = True

    def __init__(self, *, metric: str = 'max_activation', rate: float | None = None) -> None:
        super().__init__()
        rates = {'max_activation': 0.2, 'bilinear_pooling': 0.05}
        if metric not in rates:
            raise UsageError(f'metric must be one of {", ".join(rates)}, got {metric!r}.')
        self.metric = metric
        self.rate = check_fraction('rate', rates[metric] if rate is None else rate)

    def _compute_similarity(self, x: Tensor, anchor: Tensor) -> Tensor:
        if self.metric == 'bilinear_pooling':
            return F.cosine_similarity(x.flatten(2), _select_channel(x, anchor).flatten(2), dim=2)
        peaks = F.avg_pool2d(x, 3, stride=1, padding=1).flatten(2).argmax(2)
        positions = torch.stack([peaks // x.shape[3], peaks % x.shape[3]], dim=2)
        return -(positions - _select_channel(positions, anchor)).square().sum(2)

    def perturb(self, x: Tensor) -> Tensor:
        batch_size, channels = x.shape[:2]
        if not (count := int(self.rate * channels)):
            return x
        anchor = torch.randint(channels, (batch_size,), device=x.device)
        similarity = self._compute_similarity(x.detach().float(), anchor)
        is_kept = similarity < similarity.topk(count).values[:, -1:]
        return x * (is_kept / (1 - self.rate)).to(x.dtype)[:, :, None, None]


@register_as('Disout')
class Disout(Scheduled):
    """Replace a growing number of square blocks by noise (Tang et al., 2020, as released).

    Args:
        next_convolution: The layer whose weights scale the noise, if there is one.
        rate: The fraction of each map that is replaced at the end of training.
        block_size: The side of a block, or of the map if that is smaller.
        intensity: The factor alpha of the noise.
    """

    needs_maps = True

    def __init__(
        self,
        next_convolution: nn.Conv2d | None,
        *,
        rate: float = 0.09,
        block_size: int = 6,
        intensity: float = 5.0,
    ) -> None:
        super().__init__()
        if block_size < 1:
            raise UsageError(f'block_size must be positive, got {block_size}.')
        self.rate = check_fraction('rate', rate)
        self.block_size, self.intensity = block_size, intensity
        self._next_convolution = (next_convolution,)  # a tuple keeps it out of the state dict

    def _compute_noise_scale(self) -> Tensor | float:
        (convolution,) = self._next_convolution
        if convolution is None:
            return 0.01
        peaks = convolution.weight.detach().amax(0)
        signs = torch.randint_like(peaks, 2) * 2 - 1
        return (peaks * signs).mean((1, 2), keepdim=True) * (0.1 if peaks[0].numel() == 1 else 1)

    def perturb(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        side = min(self.block_size, height, width)
        rows, columns = height - side + 1, width - side + 1
        seed_rate = self.progress * (self.rate * height * width / (side**2 * rows * columns))
        seeds = ~draw_keep_mask(seed_rate.expand(*x.shape[:2], rows, columns))
        blocks = F.pad(seeds.float(), [side - 1] * 4)
        for axis in (2, 3):
            blocks = blocks.unfold(axis, side, 1).amax(-1)
        noise = torch.randn_like(x) * (
            self.intensity * self._compute_noise_scale() * x.detach().std()
        )
        kept_fraction = (1 - blocks.mean()).clamp_min(1 / blocks.numel())
        return (torch.where(blocks > 0, noise, x) / kept_fraction).to(x.dtype)


def _compute_principal_axis(points: Tensor) -> Tensor:
    """Compute the first principal axis (B, D, 1) of centered points (B, C, D) by the power method.

    `eigh` would synchronize with the device, and raises on a batch that has overflowed under AMP.
    """
    power = points.mT @ points
    for _ in range(POWER_METHOD_SQUARINGS):
        power = F.normalize(power, dim=(1, 2))  # type: ignore[arg-type]
        power = power @ power
    column = power.diagonal(dim1=1, dim2=2).argmax(1)
    return F.normalize(power.take_along_dim(column[:, None, None], dim=2), dim=1)


@register_as('FDD')
class FDD(BernoulliDropout):
    """Drop a channel more often the fewer others resemble it (Ke et al., 2020, Algorithm 1).

    Args:
        components: The principal components on which channels are compared: 2 for FDD-2D.
        cells: The number of grid cells along each component.
        rescale: Whether to divide kept units by 1 - rate.
    """

    needs_maps = True

    def __init__(self, *, components: int = 2, cells: int = 5, rescale: bool = False) -> None:
        super().__init__(rescale)
        if min(components, cells) < 1:
            raise UsageError(f'components and cells must be positive: {components=}, {cells=}.')
        self.components, self.cells = components, cells

    def rates(self, x: Tensor) -> Tensor:
        points = x.flatten(2)
        points = points - points.mean(1, keepdim=True)
        if points.shape[2] > points.shape[1]:  # smaller, with the same components up to scale
            points = points @ points.mT
        cell = x.new_zeros(*x.shape[:2], 1, dtype=torch.long)
        for _ in range(min(self.components, points.shape[2])):
            axis = _compute_principal_axis(points)
            projection = points @ axis
            points = points - projection * axis.mT
            low, high = projection.aminmax(dim=1, keepdim=True)
            fraction = ((projection - low) / (high - low)).nan_to_num(0, 0, 0)
            cell = cell * self.cells + (fraction * self.cells).long().clamp_max(self.cells - 1)
        counts = x.new_zeros(len(x), self.cells**self.components, 1)
        density = counts.scatter_add(1, cell, x.new_ones(cell.shape)).gather(1, cell)
        return (0.9 - 0.8 * density / density.amax(1, keepdim=True))[..., None]


def make_filter_kernels(family: str, sigmas: np.ndarray) -> np.ndarray:
    """Make one 3x3 kernel for each sigma."""
    rows, columns = np.mgrid[-1:2, -1:2]
    spread = 2 * sigmas[:, None, None] ** 2
    if family == 'gabor':
        return np.exp(-(columns**2) / spread) * np.cos(2 * np.pi * columns / 3)
    distance = (rows**2 + columns**2) / spread
    kernels = np.exp(-distance) * (1 - distance if family == 'laplacian' else 1)
    return kernels / kernels.sum((1, 2), keepdims=True)


@register_as('FrequencyDropout')
class FrequencyDropout(Scheduled):
    """Filter each channel with a new kernel every epoch (Islam and Glocker, 2022, as released).

    The last kernels apply at inference, since batch norm's statistics were collected with them.
    Draws depend only on the run's seed, the epoch and the block. So all layers agree on the
    family, a block's layers on the kernels, and all processes on both.

    Args:
        channels: The channel count of its input.
        path: The path of its module. Layers with the same parent form a block.
    """

    needs_maps = True
    kernels: Tensor
    seed: Tensor

    def __init__(self, channels: int, path: str) -> None:
        super().__init__()
        self._block = path.rpartition('.')[0].encode()
        self._epoch: int | None = None
        self.register_buffer('kernels', torch.tensor(IDENTITY).float().repeat(channels, 1, 1, 1))
        self.register_buffer('seed', torch.tensor(torch.initial_seed() % 2**32))

    def set_progress(self, fraction: float, epoch: int = 0) -> None:
        super().set_progress(fraction, epoch)
        if epoch == self._epoch:
            return
        self._epoch, seed, channels = epoch, int(self.seed), len(self.kernels)
        family = str(np.random.default_rng([seed, epoch]).choice(list(FILTERS)))
        low, high, unfiltered = FILTERS[family]
        generator = np.random.default_rng([seed, epoch, 1, *self._block])
        kernels = make_filter_kernels(family, generator.uniform(low, high, channels))
        kernels[generator.random(channels) < unfiltered] = IDENTITY
        kernels[abs(kernels) < 1e-10] = 0  # subnormal numbers are slow on a CPU
        self.kernels.copy_(torch.from_numpy(kernels)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.kernels):
            raise UsageError(f'FrequencyDropout got {x.shape[1]} channels. Set channels to that.')
        return F.conv2d(x, self.kernels, padding=1, groups=len(self.kernels))
