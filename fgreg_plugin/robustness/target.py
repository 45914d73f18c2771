"""What an evaluation attacks, and the description of one accuracy to measure on it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..attacks.ball import PIXELS, Ball, InputSpace
from ..attacks.search import AttackBatch
from ..attacks.surrogate import SurrogateModel
from ..errors import UsageError
from ..models import PixelModel
from ..optimization.frozen_model import FrozenModel

MAX_SMALL_IMAGE_PIXELS = 64 * 64
# Free memory per image, as a multiple of its saved activations and of its own size. The first
# covers smoothed ReLUs, gradients and workspaces; the second, the group's images and attack state.
ACTIVATION_FACTOR, IMAGE_FACTOR = 4, 64


class EvaluationTarget:
    """The attacked models, with their input shape and units. `example` is on the model's device.

    Attributes:
        model: The model as it predicts.
        surrogate: `model`, with the gradients that the reliable protocol follows.
        raw_model: The model with ACAD's uncalibrated logits; `model` itself for other heads.
        source_model: Another model, from which attacks are transferred.
        space: The model's z-score units.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        batch_size: int | None = None,
        source: nn.Module | None = None,
        normalization: tuple | None = None,
    ) -> None:
        self.shape = tuple(example.shape[1:])
        self.has_small_images = example[0, 0].numel() <= MAX_SMALL_IMAGE_PIXELS
        self.model = self.raw_model = FrozenModel(model, example, batch_size or 2)
        batch_size = self.model.batch_size = batch_size or _choose_batch_size(self.model, example)
        self.surrogate = SurrogateModel(self.model, self.shape)
        if isinstance(model, PixelModel):
            normalization = normalization or model.normalization
            if model.is_calibrated:
                self.raw_model = FrozenModel(model.with_raw_logits(), example, batch_size)
        self.source_model = None if source is None else FrozenModel(source, example, batch_size)
        if self.source_model and self.source_model.num_classes != self.model.num_classes:
            raise UsageError(
                f'`transfer_from` has {self.source_model.num_classes} classes, '
                f'but the evaluated model has {self.model.num_classes}.'
            )
        self.space = _parse_normalization(normalization, self.shape[0])

    def set_batch_size(self, batch_size: int) -> None:
        for model in filter(None, (self.model, self.raw_model, self.source_model)):
            model.batch_size = batch_size


def _measure_saved_bytes(model: nn.Module, images: Tensor) -> int:
    """Return the size of the tensors that a forward pass saves for the backward pass."""
    sizes = []

    def record_size(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda x: x):
        model(images.detach().requires_grad_())
    return sum(sizes)


def _choose_batch_size(model: FrozenModel, example: Tensor) -> int:
    pixel_count, backend = example[0, 0].numel(), torch.get_device_module(model.device)
    if example.is_cpu:  # small batches keep the activations in the cache
        return min(max(2**18 // pixel_count, 2), 128)
    if hasattr(backend, 'mem_get_info'):
        # The weights are saved too, but cancel in the difference.
        one, two = (_measure_saved_bytes(model.optimized, example[[0] * n]) for n in (1, 2))
        if two > one:  # otherwise the model has no gradient
            image_bytes = ACTIVATION_FACTOR * (two - one) + IMAGE_FACTOR * example[0].nbytes
            count = min(max(backend.mem_get_info(model.device)[0] // image_bytes, 1), 1024)
            return 2 ** (count.bit_length() - 1)  # a power of two varies less with the free memory
    return min(max(2**21 // pixel_count, 2), 1024)


def _parse_normalization(normalization: tuple | None, channels: int) -> InputSpace:
    if normalization is None:
        return PIXELS
    mean, std = (tuple(map(float, values)) for values in normalization)
    if not (len(mean) == len(std) and len(std) in (1, channels) and min(std) > 0):
        raise UsageError(f'`normalization` must be (means, positive stds) of {channels} channels.')
    return InputSpace(mean, std)


@dataclass(frozen=True)
class Measurement:
    """An attack or a corruption, after which accuracy is measured.

    Attributes:
        run: Maps a batch to perturbed images.
        passes: The maximum number of gradient passes for one image.
        ball: Its budget, if it has one. The reliable accuracy is measured for each budget.
        as_published: It receives raw logits, and its images are scored without projection.
        on_all_images: It also receives the misclassified images, which may become correct.
            Otherwise an image counts only if it is correct before and after.
        options: Its settings, for the report.
    """

    name: str
    protocol: str
    run: Callable[[AttackBatch], Tensor]
    passes: float
    ball: Ball | None = None
    as_published: bool = False
    on_all_images: bool = False
    note: str = ''
    options: dict = field(default_factory=dict)

    @property
    def key(self) -> str:
        return format_key(self.name, self.ball)


def format_key(name: str, ball: Ball | None) -> str:
    return name if ball is None else f'{name}@{ball.label}'
