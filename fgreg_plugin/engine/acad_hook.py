"""Captures ACAD's weight and gradient under an MMEngine runner."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from ..errors import ConfigError
from ..nn.acad import ACADClassifier
from ..nn.gradient_capture import GradientCapture
from .extension_points import wrap_gradient_clipping


def _find_optim_wrapper(classifier: ACADClassifier, runner: Runner) -> OptimWrapper:
    """Return the wrapper that holds `classifier`, or the first one if it is frozen."""
    weight = classifier.fc.weight
    wrappers = runner.optim_wrapper
    wrappers = list(wrappers.values()) if isinstance(wrappers, OptimWrapperDict) else [wrappers]
    for wrapper in wrappers:
        groups = wrapper.optimizer.param_groups
        if any(param is weight for group in groups for param in group['params']):
            return wrapper
    if weight.requires_grad:
        raise ConfigError(
            "ACAD's classifier is in no optimizer. Sharded training is not supported."
        )
    return wrappers[0]


def _capture_and_clip(capture: GradientCapture, clip: Callable, *args: Any, **kwargs: Any) -> Any:
    capture.before_clipping()
    return clip(*args, **kwargs)


@HOOKS.register_module()
class ACADHook(Hook):
    """Gives every ACAD classifier in the model the previous step's W and dL/dW (Eq. 3).

    The gradient is unscaled, unclipped, accumulated and averaged over processes.
    A step skipped for overflow leaves the pair unchanged. On a model without ACAD the hook does
    nothing, so that one config can serve both.
    """

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def before_train(self, runner: Runner) -> None:
        self._cleanup.close()
        for classifier in runner.model.modules():
            if not isinstance(classifier, ACADClassifier):
                continue
            if runner.iter == 0:  # a resumed run keeps the pair from its checkpoint
                classifier.reset_history()
            wrapper = _find_optim_wrapper(classifier, runner)
            capture = GradientCapture(classifier, wrapper.optimizer)
            self._cleanup.callback(capture.remove)
            clip = partial(_capture_and_clip, capture)
            self._cleanup.enter_context(wrap_gradient_clipping(wrapper, clip))

    def after_train(self, runner: Runner) -> None:
        self._cleanup.close()
