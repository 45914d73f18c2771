"""Private copies of a model for attacks, prediction and explanations. The original is unchanged."""

from collections.abc import Callable
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .convolutions import fold_batch_norm, optimize_convolutions
from .isolation import disable_tf32
from .out_of_memory import is_out_of_memory

Forward = Callable[[Tensor], Tensor]


def get_model_device(model: nn.Module, default: torch.device) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), default)


def backpropagate(forward: Forward, images: Tensor, loss: Forward) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, the per-image losses, and their gradient with respect to `images`."""
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        logits = forward(images)
        losses = loss(logits)
        if not losses.requires_grad:  # the model detaches its graph; the masking checks report it
            return logits, losses, torch.zeros_like(images)
        (gradient,) = torch.autograd.grad(losses.sum(), images, materialize_grads=True)
    return logits.detach(), losses.detach(), gradient.nan_to_num(0.0)


class _FrozenCopy(nn.Module):
    """An fp32 copy in eval mode. The model may modify its input in place, or squeeze its output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # `deepcopy` rejects non-leaf tensors: weight norm's, or an activation stored on a module.
        detached = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in vars(module).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        self.model, self.detaches_input = deepcopy(model, detached).float(), False
        for parameter in self.eval().parameters():
            parameter.requires_grad, parameter.grad = False, None
        for module in self.modules():
            if getattr(module, 'with_cp', False):  # MMPretrain's checkpointing breaks autograd.grad
                module.with_cp = False  # type: ignore[assignment]

    def forward(self, images: Tensor) -> Tensor:
        images = images.detach() if self.detaches_input else images
        # Normalization is faster in the default layout; the first convolution follows its weight.
        logits = self.model(images.clone(memory_format=torch.contiguous_format))
        is_squeezed = len(images) == 1 and getattr(logits, 'ndim', None) == 1
        return logits[None] if is_squeezed else logits


def create_optimized_copy(
    model: nn.Module, example: Tensor, expected_logits: Tensor
) -> _FrozenCopy:
    """Return the fastest frozen copy that reproduces `expected_logits` on `example`.

    Call it with TF32 disabled, since TF32's rounding error exceeds the tolerance.
    """
    for folds_norms in (True, False):
        try:
            copy = _FrozenCopy(model)
            copy = fold_batch_norm(copy) if folds_norms else copy  # type: ignore[assignment]
            optimize_convolutions(copy.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
            logits, _, _ = backpropagate(copy, example, lambda logits: logits[:, 0])
        except (RuntimeError, TypeError, AttributeError):
            continue  # such as `view` on a channels-last tensor, or a norm without statistics
        if (logits - expected_logits).abs().max() <= 1e-4 * expected_logits.abs().max():
            return copy
    copy = _FrozenCopy(model)
    try:
        backpropagate(copy, example, lambda logits: logits[:, 0])
    except RuntimeError as error:  # such as `numpy()` on the input
        copy.detaches_input = not is_out_of_memory(error)
    return copy


class FrozenModel:
    """Two frozen fp32 copies: `reference` decides every result, and attacks query `optimized`.

    Args:
        model: A module from images in [0, 1] to logits.
        example: A few images, on which the two copies must agree.
        batch_size: The maximum number of images in one pass.
    """

    def __init__(self, model: nn.Module, example: Tensor, batch_size: int) -> None:
        self.batch_size, self.device = batch_size, get_model_device(model, example.device)
        self.reference = _FrozenCopy(model)
        example = example[:batch_size].to(self.device)
        with torch.no_grad(), disable_tf32(self.device):
            logits = self.reference(example)
            if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
                got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits)
                raise UsageError(f'The model must return logits (images, 2+ classes), got {got}.')
            self.optimized = create_optimized_copy(model, example, logits)
        self.reference.detaches_input = self.optimized.detaches_input
        self.num_classes = logits.shape[1]

    def forward_bf16(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.optimized(images).float()

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the reference logits of any number of images."""
        if not len(images):
            return images.new_empty(0, self.num_classes)
        return torch.cat([self.reference(batch) for batch in images.split(self.batch_size)])

    def predict(self, images: Tensor) -> Tensor:
        return self.compute_logits(images).argmax(1)
