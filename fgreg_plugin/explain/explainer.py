"""Grad-CAM for CNNs and transformers, with automatic selection of the target layer."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..nn.sps import MidBranch
from ..optimization.frozen_model import FrozenModel, get_model_device
from ..optimization.isolation import isolate_global_state
from .regions import Regions
from .saliency import make_heat_map

MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens


def _infer_token_grid(token_count: int, height: int, width: int) -> tuple[int, int] | None:
    """Return the (rows, columns) of square patches that match `token_count`, exact fits first."""
    candidates = [
        (bool(height % patch or width % patch), token_count - rows * columns, rows, columns)
        for patch in range(1, min(height, width))
        for rounding in (math.floor, math.ceil)
        for rows, columns in [(rounding(height / patch), rounding(width / patch))]
        if rows * columns > 1 and 0 <= token_count - rows * columns <= MAX_PREFIX_TOKENS
    ]
    return min(candidates)[2:] if candidates else None


def _to_feature_map(output: Tensor, height: int, width: int) -> Tensor | None:
    """Convert (B, C, h, w), (B, h, w, C) or tokens (B, N, C) to (B, C, h, w); None if pooled."""
    if output.ndim == 3 and output.shape[2] > 1:
        grid = _infer_token_grid(output.shape[1], height, width)
        return output[:, -math.prod(grid) :].transpose(1, 2).unflatten(2, grid) if grid else None
    if output.ndim != 4:
        return None
    # The spatial axes are the two with the image's aspect ratio.
    feature_map = min(
        (output, output.permute(0, 3, 1, 2)),
        key=lambda layout: abs(math.log(layout.shape[2] * width / (layout.shape[3] * height))),
    )
    return feature_map if feature_map.shape[2] * feature_map.shape[3] > 1 else None


def _trace_gradients(model: nn.Module, image: Tensor) -> list[tuple[str, Tensor]]:
    """Return the top logit's gradient at each module that runs once, in reverse call order."""
    names = {module: name for name, module in model.named_modules()}
    calls: dict[str, list] = defaultdict(list)
    with ExitStack() as hooks:
        for module in names:
            handle = module.register_forward_hook(lambda m, _, out: calls[names[m]].append(out))
            hooks.enter_context(handle)
        score = model(image.clone().requires_grad_()).max()
    if not score.requires_grad:
        raise UsageError("Grad-CAM needs gradients, but the model's output has none.")
    outputs = {
        name: output
        for name, (output, *repeats) in calls.items()
        if not repeats and getattr(output, 'requires_grad', False)
    }
    gradients = torch.autograd.grad(score, list(outputs.values()), allow_unused=True)
    return [(name, grad) for name, grad in zip(outputs, gradients) if grad is not None][::-1]


def _find_target_layer(model: nn.Module, image: Tensor, suffix: str | None) -> str:
    """Return the name of the last layer whose positions affect the score of `image` (1, C, H, W).

    If only a class token is classified, that is the norm before the final attention. With
    `suffix`, only layers whose names end with it are considered.
    """
    mid_convs = {module.conv for module in model.modules() if isinstance(module, MidBranch)}
    uses_class_token = False
    for name, gradient in _trace_gradients(model, image):
        layer, gradient_map = model.get_submodule(name), _to_feature_map(gradient, *image.shape[2:])
        if gradient_map is None:
            continue
        if suffix is not None:
            if f'.{name}'.endswith(f'.{suffix}') and gradient_map.any():
                return name
        elif not gradient_map.any():
            uses_class_token |= gradient.ndim == 3
        elif uses_class_token:
            if gradient.ndim == 3 and 'Norm' in type(layer).__name__:
                return name
        elif layer not in mid_convs:
            return name
    raise UsageError(
        f'The model has no layer{f" named {suffix!r}" if suffix else ""} that runs once and '
        'outputs a feature map or patch tokens on which the score depends.'
    )


def _resolve_classes(classes: Any, logits: Tensor) -> Tensor:
    if classes is None:
        return logits.argmax(1)
    classes, class_count = torch.as_tensor(classes, device=logits.device), logits.shape[1]
    is_valid = classes.shape in ((), logits.shape[:1]) and not classes.is_floating_point()
    if not is_valid or ((classes < 0) | (classes >= class_count)).any():
        raise UsageError(f'`classes` must be one index below {class_count}, or one per image.')
    return classes.long().expand(len(logits)).clone()


@dataclass(frozen=True)
class Explanation:
    """The saliency maps of one class for each of B images."""

    logits: Tensor  # (B, K)
    classes: Tensor  # (B,): the explained class
    grad_cam_cells: Tensor  # (B, h, w), at the layer's resolution and not rescaled
    grad_cam: Tensor  # (B, H, W), at the images' resolution and in [0, 1]
    regions: Regions | None  # the decomposed mid-level score, if the model has an SPS head


class Explainer:
    """Compute Grad-CAM (Selvaraju et al., 2017, Eq. 2) and SPS's regions in one forward pass.

    Tokens keep their own gradients (HiResCAM), which equals Grad-CAM if average pooling follows.
    Only the layers after the target layer are differentiated. The explainer uses a frozen copy,
    so `model` is not modified, and later changes to it have no effect.

    Args:
        model: A module from images to logits.
        example: Images (N, C, H, W) of the size that will be explained.
        layer: A suffix of the target layer's name, such as 'layer3'. Default: the last map.
    """

    def __init__(self, model: nn.Module, example: Tensor, *, layer: str | None = None) -> None:
        device = get_model_device(model, example.device)
        with isolate_global_state(0, device):
            example = example[:1].detach().to(device)
            self.frozen_model = frozen = FrozenModel(model, example, batch_size=8)
            self.layer = _find_target_layer(frozen.reference.model, example, layer)
        # The optimized copy folds batch norm into convolutions, which changes their outputs.
        is_convolution = isinstance(frozen.reference.model.get_submodule(self.layer), nn.Conv2d)
        self._model: Any = frozen.reference if is_convolution else frozen.optimized
        self.mid_branches = [m for m in self._model.modules() if isinstance(m, MidBranch)]

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        return self._model(images)

    def _forward(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the logits, the target layer's output and each mid branch's filter maps."""
        outputs, filter_maps = [], []

        def start_graph(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            outputs.append(output.detach().requires_grad_())
            return outputs[0].clone()  # the next layer may modify it in place

        def record_filter_maps(module: nn.Module, inputs: Any, output: Tensor) -> None:
            filter_maps.append(output.detach().relu())

        with ExitStack() as hooks:
            layer = self._model.model.get_submodule(self.layer)
            hooks.enter_context(layer.register_forward_hook(start_graph))
            for branch in self.mid_branches:
                hooks.enter_context(branch.conv.register_forward_hook(record_filter_maps))
            return self._model(images), outputs[0], filter_maps

    def __call__(self, images: Tensor, classes: Any = None) -> Explanation:
        """Explain a batch. `classes` is one index, one per image, or None for the predictions."""
        size = images.shape[2:]
        with torch.inference_mode(False), torch.enable_grad():
            logits, output, maps = self._forward(images.detach().to(self.frozen_model.device))
            classes = _resolve_classes(classes, logits)
            (grad,) = torch.autograd.grad(logits.gather(1, classes[:, None]).sum(), output)
        activation, gradient = _to_feature_map(output.detach(), *size), _to_feature_map(grad, *size)
        if activation is None or gradient is None:
            raise UsageError(f'Images of size {tuple(size)} give no feature map at {self.layer}.')
        if output.ndim == 4:  # attention reads few tokens, so their gradients must not be averaged
            gradient = gradient.mean((2, 3), keepdim=True)
        cells = (gradient * activation).sum(1).relu()
        regions = None
        if maps:  # the mean of several branches equals one branch with all their filters
            weights = torch.cat([branch.fc.weight[classes] for branch in self.mid_branches], 1)
            regions = Regions(torch.cat(maps, 1), weights / len(maps))
        return Explanation(logits.detach(), classes, cells, make_heat_map(cells, size), regions)
