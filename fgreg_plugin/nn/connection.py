"""Connects ACAD to the optimizer of a plain torch training loop."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UsageError
from .acad import ACADClassifier
from .gradient_capture import GradientCapture

_captures: WeakValueDictionary[tuple[int, int], GradientCapture] = WeakValueDictionary()


class _CheckedCapture(GradientCapture):
    """A capture that raises if the gradient was clipped without a call of `before_clipping`."""

    def __init__(self, classifier: ACADClassifier, optimizer: Optimizer) -> None:
        if earlier := _captures.get(key := (id(classifier), id(optimizer))):
            earlier.remove()  # connected again, as by a notebook's cell; it would miss the call
        super().__init__(classifier, optimizer)
        _captures[key] = self
        self._after_backward: tuple[int, Tensor] | None = None  # the gradient's version and norm
        if (weight := classifier.fc.weight).requires_grad and 'G' in classifier.alpha:
            self._handles.append(weight.register_post_accumulate_grad_hook(self._record_gradient))

    def _record_gradient(self, weight: Any) -> None:
        def record() -> None:
            self._after_backward = weight.grad._version, weight.grad.norm()

        # Queued twice, so that it runs after the callback in which DDP averages the gradient.
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        queue_callback(lambda: queue_callback(record))

    def _capture_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        gradient, recorded = self._classifier.fc.weight.grad, self._after_backward
        self._after_backward = None
        is_unannounced = self._unclipped_gradient is None
        if is_unannounced and recorded and gradient is not None and gradient._version > recorded[0]:
            # A GradScaler divides by a power of two. After an overflow the exponent is not finite.
            exponent = (recorded[1] / gradient.norm()).log2()
            if (exponent - exponent.round()).abs() > 1e-4:
                raise UsageError(
                    'The gradient was clipped or rescaled after backward, but ACAD needs the '
                    'unclipped one. Call before_clipping() on the result of connect_acad first.'
                )
        super()._capture_step(optimizer, args, kwargs)


class ACADConnection:
    """The gradient captures of one model and optimizer."""

    def __init__(self, captures: list[GradientCapture]) -> None:
        self._captures = captures

    def before_clipping(self) -> None:
        """Call this just before gradients are clipped, to capture the unclipped gradients."""
        for capture in self._captures:
            capture.before_clipping()

    def remove(self) -> None:
        for capture in self._captures:
            capture.remove()


def connect_acad(model: nn.Module, optimizer: Optimizer) -> ACADConnection:
    """Give every ACAD classifier in `model` the W and dL/dW of each of the optimizer's steps.

    On a model without ACAD it does nothing, so that one loop can serve every method.
    """
    classifiers = [module for module in model.modules() if isinstance(module, ACADClassifier)]
    optimized = {parameter for group in optimizer.param_groups for parameter in group['params']}
    weights = {classifier.fc.weight for classifier in classifiers}
    if any(weight.requires_grad for weight in weights - optimized):
        raise UsageError("`optimizer` does not train ACAD's classifier. Pass the one that does.")
    return ACADConnection([_CheckedCapture(classifier, optimizer) for classifier in classifiers])
