"""Records W and dL/dW of ACAD's Eq. 3 at each optimizer step."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .acad import ACADClassifier


class GradientCapture:
    """Copies into a classifier's `prev_weight` and `prev_weight_grad` just before each step.

    At that point the gradient is accumulated and averaged over processes; a tensor hook would
    see only this process's part of it.
    """

    def __init__(self, classifier: ACADClassifier, optimizer: Optimizer) -> None:
        self._classifier = classifier
        self._unclipped_gradient: Tensor | None = None
        self._handles = [optimizer.register_step_pre_hook(self._capture_step)]
        classifier.is_connected = True

    def before_clipping(self) -> None:
        """Call this just before gradients are clipped, to capture the unclipped gradient."""
        gradient = self._classifier.fc.weight.grad
        self._unclipped_gradient = None if gradient is None else gradient.clone()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._classifier.is_connected = False

    @torch.no_grad()
    def _capture_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        classifier = self._classifier
        weight: Tensor = classifier.fc.weight
        gradient = weight.grad if self._unclipped_gradient is None else self._unclipped_gradient
        self._unclipped_gradient = None
        if gradient is None:
            gradient = torch.zeros_like(weight)
        # A GradScaler leaves unscaling, and skipping on overflow, to a fused optimizer.
        if (scale := getattr(optimizer, 'grad_scale', None)) is not None:
            gradient = gradient / scale
        if (found_inf := getattr(optimizer, 'found_inf', None)) is not None:
            gradient = torch.where(found_inf > 0, classifier.prev_weight_grad, gradient)
            weight = torch.where(found_inf > 0, classifier.prev_weight, weight)
        classifier.prev_weight.copy_(weight)
        classifier.prev_weight_grad.copy_(gradient)
