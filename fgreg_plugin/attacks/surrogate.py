"""The gradients that the reliable protocol follows, adapted to what a model does to its own."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.transforms.functional import center_crop

from ..optimization.frozen_model import Forward, FrozenModel, backpropagate
from ..optimization.isolation import isolate_global_state
from .ball import create_image_generator

RELU_FUNCTIONS = {F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_}
ROUNDING_FUNCTIONS = {torch.round, torch.floor, torch.ceil, Tensor.round, Tensor.floor, Tensor.ceil}
RANDOM_MODEL_PASSES = 8
MAX_BYPASS_RESIDUAL = 0.35


class _SmoothedReLU(torch.autograd.Function):
    """ReLU with the derivative of softplus, at `temperature` times an image's mean |input|."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, temperature: float, inplace: bool) -> Tensor:
        total = torch.linalg.vector_norm(inputs, 1, tuple(range(1, inputs.ndim)), keepdim=True)
        width = total * (temperature * total.numel() / max(inputs.numel(), 1))
        ctx.save_for_backward((inputs / width.clamp_min(1e-30)).sigmoid_())
        if inplace:
            ctx.mark_dirty(inputs)
        return F.relu(inputs, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient * ctx.saved_tensors[0], None, None


class _SurrogateDerivatives(TorchFunctionMode):
    """Replaces the derivatives of ReLU and of rounding, and leaves their values unchanged."""

    def __init__(self, temperature: float, skips_rounding: bool) -> None:
        self._temperature, self._skips_rounding = temperature, skips_rounding

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._temperature and function in RELU_FUNCTIONS and args and args[0].requires_grad:
            inplace = kwargs.get('inplace', function in (torch.relu_, Tensor.relu_))
            return _SmoothedReLU.apply(args[0], self._temperature, inplace)
        result = function(*args, **kwargs)
        if self._skips_rounding and function in ROUNDING_FUNCTIONS and args:
            return _attach_gradient(result, args[0])
        return result


def _attach_gradient(values: Tensor, approximation: Tensor) -> Tensor:
    """Return `values` with the gradient of `approximation`."""
    return values.detach() + (approximation - approximation.detach())


def create_test_images(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return four fixed images off the 8-bit grid, coarse enough to survive JPEG and resizing."""
    generator = create_image_generator(0)
    coarse = F.interpolate(torch.rand(4, shape[0], 4, 4, generator=generator), shape[1:])
    return (0.9 * coarse + 0.1 * torch.rand(coarse.shape, generator=generator)).to(device)


def compute_gradient_norms(forward: Forward, images: Tensor) -> Tensor:
    """Return the norm of each image's gradient of a fixed combination of the outputs."""

    def combine(outputs: Tensor) -> Tensor:
        return outputs @ torch.arange(outputs.shape[1]).to(outputs).cos()

    return backpropagate(forward, images, combine)[2].flatten(1).abs().sum(1)


def looks_like_probabilities(outputs: Tensor) -> Tensor:
    return (outputs >= 0).all(1) & ((outputs.sum(1) - 1).abs() < 1e-5)


def differs_between_passes(model: FrozenModel, images: Tensor) -> Tensor:
    first, second = model.compute_logits(images), model.compute_logits(images)
    return (first - second).norm(dim=1) > 1e-4 * first.norm(dim=1)


def _resize(images: Tensor, size: list[int]) -> Tensor:
    return images if size == [*images.shape[2:]] else F.interpolate(images, size, mode='bilinear')


class _PreprocessingBypass:
    """Backpropagates from `layer`'s input to the image, through a linear fit of what lies between.

    This is BPDA (Athalye et al., 2018, section 4.1). The fit resizes or center-crops the image and
    mixes its channels, so it includes any normalization and change of channel order.

    Attributes:
        residual: The norm of the fit's error, relative to that of the layer's centered input.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self.residual = layer, math.inf
        self._reshape: Callable = _resize
        self._weight: Tensor | None = None

    def _fit(self, images: Tensor, maps: Tensor) -> None:
        for reshape in (_resize, center_crop):
            pair = reshape(images, list(maps.shape[2:])), maps
            x, y = (v.detach().transpose(0, 1).flatten(1).T.float().cpu() for v in pair)
            x, y = x - x.mean(0), y - y.mean(0)
            weight = torch.linalg.pinv(x) @ y
            residual = float((x @ weight - y).norm() / y.norm().clamp_min(1e-30))
            if residual < self.residual:
                self._reshape, self._weight, self.residual = reshape, weight.to(images), residual

    def _approximate(self, images: Tensor, inputs: Tensor) -> Tensor:
        maps = inputs if inputs.ndim == 4 else inputs.reshape(images.shape)
        if self._weight is None:
            self._fit(images, maps)
        images = self._reshape(images, list(maps.shape[2:]))
        return torch.einsum('nchw,cd->ndhw', images, self._weight).reshape(inputs.shape)

    def __call__(self, forward: Forward, images: Tensor) -> Tensor:
        def connect_input(layer: nn.Module, args: tuple) -> tuple:
            return _attach_gradient(args[0], self._approximate(images, args[0])), *args[1:]

        with self._layer.register_forward_pre_hook(connect_input):
            return forward(images.detach())


def _list_layers_in_call_order(model: nn.Module, images: Tensor) -> list[nn.Module]:
    layers: list[nn.Module] = []
    with ExitStack() as stack, torch.no_grad():
        for layer in model.modules():
            if list(layer.parameters(False)) and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(lambda x, _: layers.append(x)))
        model(images)
    return layers


class SurrogateModel:
    """Gives an attack a frozen model's logits, with usable gradients.

    Attributes:
        adaptations: What the model needed: 'straight-through rounding' or 'preprocessing bypass'
            if it has no gradient, 'gradient averaging' if it is random, and 'log-probabilities'.
    """

    def __init__(self, model: FrozenModel, shape: tuple[int, ...]) -> None:
        self.frozen_model, images = model, create_test_images(shape, model.device)
        self._bypass: _PreprocessingBypass | None = None
        self._skips_rounding = self._takes_logarithm = False
        self._can_smooth = True
        self._restore_gradient(images[: model.batch_size])
        self._can_smooth = self._check_smoothing(images[: model.batch_size])
        self._takes_logarithm = bool(looks_like_probabilities(model.compute_logits(images)).all())
        self._pass_count = RANDOM_MODEL_PASSES if differs_between_passes(model, images).any() else 1
        adaptations = {
            'straight-through rounding': self._skips_rounding,
            'preprocessing bypass': self._bypass,
            'gradient averaging': self._pass_count > 1,
            'log-probabilities': self._takes_logarithm,
        }
        self.adaptations = [name for name, is_used in adaptations.items() if is_used]

    @property
    def is_faithful(self) -> bool:
        """Whether the gradient is the model's own, or a close fit of the steps that lack one."""
        return self._bypass is None or self._bypass.residual <= MAX_BYPASS_RESIDUAL

    def _restore_gradient(self, images: Tensor) -> None:
        for skips_rounding in (False, True):
            self._skips_rounding = skips_rounding
            if compute_gradient_norms(self.forward, images).any():
                return
        self._skips_rounding = False
        for layer in _list_layers_in_call_order(self.frozen_model.optimized, images):
            self._bypass = _PreprocessingBypass(layer)
            with suppress(RuntimeError, IndexError):  # the layer's input is not an image
                if compute_gradient_norms(self.forward, images).any():
                    return
        self._bypass = None

    def _check_smoothing(self, images: Tensor) -> bool:
        """Return whether the smoothed gradient tends to the exact one at a low temperature.

        It does not under activation checkpointing, which recomputes ReLU without the smoothing.
        """
        norms = []
        for temperature in (0.0, 1e-6):
            with isolate_global_state(0, images.device), suppress(RuntimeError):
                forward = partial(self.forward, temperature=temperature)
                norms.append(compute_gradient_norms(forward, images))
        return len(norms) == 2 and torch.allclose(norms[1], norms[0], rtol=0.05, atol=0)

    def convert_to_logits(self, outputs: Tensor) -> Tensor:
        return outputs.clamp_min(1e-38).log() if self._takes_logarithm else outputs

    def forward(self, images: Tensor, temperature: float = 0.0, bf16: bool = False) -> Tensor:
        """Return the logits. With a `temperature`, inactive ReLUs near 0 pass a gradient too."""
        forward: Forward = self.frozen_model.forward_bf16 if bf16 else self.frozen_model.optimized
        temperature = temperature if self._can_smooth else 0.0
        mode = _SurrogateDerivatives(temperature, self._skips_rounding)
        with mode if temperature or self._skips_rounding else nullcontext():
            outputs = self._bypass(forward, images) if self._bypass else forward(images)
        return self.convert_to_logits(outputs)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits of one batch, averaged over several passes if the model is random."""
        passes = (self.frozen_model.optimized(images) for _ in range(self._pass_count))
        return sum(map(self.convert_to_logits, passes)) / self._pass_count  # type: ignore[return-value]

    def backpropagate(self, images: Tensor, loss: Forward, **options: Any) -> tuple[Tensor, ...]:
        """Return the logits, losses and gradient, averaged if the model is random (EOT)."""
        forward = partial(self.forward, **options)
        passes = [backpropagate(forward, images, loss) for _ in range(self._pass_count)]
        return (
            passes[0] if len(passes) == 1 else tuple(torch.stack(x).mean(0) for x in zip(*passes))
        )
