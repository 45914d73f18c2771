"""Common corruptions from torchvision. The severities are ours: this is not ImageNet-C."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from .search import AttackBatch


def _add_noise(batch: AttackBatch, sigma: float, seed: int) -> Tensor:
    images = batch.images
    noise = [torch.randn(images.shape[1:], generator=g) for g in batch.create_generators(seed)]
    return (images + sigma * torch.stack(noise).to(images)).clamp(0, 1)


def _apply_blur(batch: AttackBatch, sigma_at_224: float, seed: int) -> Tensor:
    side = min(batch.images.shape[2:])
    # A sigma proportional to the side would be far below one pixel on small images.
    sigma = sigma_at_224 * math.sqrt(side / 224)
    radius = min(math.ceil(3 * sigma), side - 1)
    return TF.gaussian_blur(batch.images, [2 * radius + 1] * 2, [sigma] * 2)


def _compress_jpeg(batch: AttackBatch, quality: float, seed: int) -> Tensor:
    pixels = (batch.images * 255).round().to('cpu', torch.uint8)
    # Through Pillow, since torchvision's own codec is deprecated.
    decoded = (TF.jpeg(TF.to_pil_image(image), int(quality)) for image in pixels)
    return (torch.stack(list(map(TF.pil_to_tensor, decoded))) / 255).to(batch.images)


CORRUPTIONS: dict[str, tuple[Callable[[AttackBatch, float, int], Tensor], tuple[float, ...]]] = {
    'gaussian-noise': (_add_noise, (0.02, 0.05, 0.1, 0.15, 0.25)),
    'blur': (_apply_blur, (1, 1.5, 2, 3, 4)),
    'brightness': (lambda b, x, _: TF.adjust_brightness(b.images, x), (1.25, 1.5, 2, 2.5, 3)),
    'contrast': (lambda b, x, _: TF.adjust_contrast(b.images, x), (0.75, 0.5, 0.3, 0.2, 0.1)),
    'jpeg': (_compress_jpeg, (50, 30, 20, 10, 5)),
}
SEVERITIES = range(1, 6)


def apply_corruption(batch: AttackBatch, *, name: str, severity: int, seed: int) -> Tensor:
    function, strengths = CORRUPTIONS[name]
    return function(batch, strengths[severity - 1], seed)
