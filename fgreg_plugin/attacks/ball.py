"""The threat model: a norm ball around each image, clipped to [0, 1], and its units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError

NORMS = ('Linf', 'L2')
NOISE_OFFSET_COUNT, NOISE_STRIDE = 65521, 40493  # a prime, and its golden section


def parse_eps(value: str | float, norm: str = 'Linf') -> float:
    """Parse a radius in pixel units, written as '8/255' or 0.031."""
    try:
        text = ''.join(value.split()) if isinstance(value, str) else str(float(value))
        numerator, _, denominator = text.partition('/')
        eps = float(Fraction(numerator) / Fraction(denominator if '/' in text else 1))
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise UsageError(f'`eps` must be written like 8/255 or 0.031, got {value!r}.') from None
    if eps < 0:
        raise UsageError(f'`eps` must not be negative, got {value}.')
    if norm == 'Linf' and eps >= 1:  # such a ball holds every image, so gray levels were meant
        raise UsageError(f'`eps` is in pixel units (white is 1). For {value}, write {eps:g}/255.')
    return eps


def create_image_generator(*keys: int) -> torch.Generator:
    """Return a generator that depends only on `keys`, and not on the batch or the process."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def _compute_norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2, 3), keepdim=True)


def _compute_maximum(values: Tensor) -> Tensor:
    return values.abs().amax((1, 2, 3), keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)


def _normalize(values: Tensor) -> Tensor:
    # Squares of a vanishing gradient would underflow, so scale the maximum to 1 first.
    values = values / _compute_maximum(values)
    return values / _compute_norm(values).clamp_min(1)


@lru_cache(maxsize=1)
def _create_noise_pool(size: int, norm: str, seed: int | tuple, device: torch.device) -> Tensor:
    """Return overlapping windows of `size` random values, so that a start is one device gather."""
    generator = create_image_generator(*np.atleast_1d(seed))
    noise = torch.empty(size + NOISE_OFFSET_COUNT)
    noise = (
        noise.normal_(generator=generator)
        if norm == 'L2'
        else noise.uniform_(-1, 1, generator=generator)
    )
    return noise.to(device).unfold(0, size, 1)


@lru_cache
def _create_radii(eps: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(eps, device=device).view(-1, 1, 1)


@dataclass(frozen=True)
class Ball:
    """A norm ball with radius `eps` in pixel units; for 'Linf', optionally one per channel."""

    eps: float | tuple[float, ...]
    norm: str = 'Linf'

    @property
    def min_eps(self) -> float:
        return float(np.min(self.eps))

    @property
    def label(self) -> str:
        if isinstance(self.eps, tuple):
            return f'{min(self.eps) * 255:.3g}-{max(self.eps) * 255:.3g}/255'
        levels = round(self.eps * 255, 2)
        is_round = 0 < levels < 255 and math.isclose(levels / 255, self.eps)
        is_shorter = len(f'{levels:g}') + 2 < len(f'{self.eps:.6g}')
        return f'{levels:g}/255' if is_round and is_shorter else f'{self.eps:.6g}'

    def contains(self, other: 'Ball') -> bool:
        return self.norm == other.norm and bool(np.all(np.greater_equal(self.eps, other.eps)))

    def _get_radius(self, like: Tensor) -> float | Tensor:
        return _create_radii(self.eps, like.device) if isinstance(self.eps, tuple) else self.eps

    def project(self, points: Tensor, clean: Tensor) -> Tensor:
        radius = self._get_radius(clean)
        if self.norm == 'Linf':
            return points.clamp(clean - radius, clean + radius).clamp_(0, 1)
        delta = points - clean
        factor = (radius / _compute_norm(delta).clamp_min(1e-12)).clamp_max(1)
        return (clean + delta * factor).clamp_(0, 1)

    def step(self, points: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Take one projected step of steepest ascent. `size` is in units of `eps`."""
        direction = gradient.sign() if self.norm == 'Linf' else _normalize(gradient)
        return self.project(points + direction * (size * self._get_radius(clean)), clean)

    def draw_start(self, clean: Tensor, keys: Tensor, seed: int | tuple[int, ...]) -> Tensor:
        """Draw a point on each image's sphere that depends only on `seed` and its integer key."""
        pool = _create_noise_pool(clean[0].numel(), self.norm, seed, clean.device)
        offsets = keys.to(clean.device) * NOISE_STRIDE % NOISE_OFFSET_COUNT
        noise = pool[offsets].view(clean.shape).to(clean)
        noise = _normalize(noise) if self.norm == 'L2' else noise / _compute_maximum(noise)
        return self.project(clean + self._get_radius(clean) * noise, clean)


@dataclass(frozen=True)
class InputSpace:
    """The units of an attack's steps: pixels, or the z-scores of the ACAD paper."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    @property
    def is_pixels(self) -> bool:
        return set(self.std) == {1.0}

    @property
    def clip_values(self) -> tuple[float, float]:
        """One range for all channels, as in the authors' script."""
        bounds = [(x - mean) / std for mean, std in zip(self.mean, self.std) for x in (0, 1)]
        return min(bounds), max(bounds)

    def create_ball(self, eps: float) -> Ball:
        """Convert an L-inf radius in these units to a ball in pixel units."""
        radii = tuple(eps * std for std in self.std)
        return Ball(radii[0] if len(set(radii)) == 1 else radii)

    def from_pixels(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.mean, self.std]).view(2, -1, 1, 1)
        return (images - mean) / std

    def to_pixels(self, values: Tensor) -> Tensor:
        mean, std = values.new_tensor([self.mean, self.std]).view(2, -1, 1, 1)
        return values * std + mean


PIXELS = InputSpace()
