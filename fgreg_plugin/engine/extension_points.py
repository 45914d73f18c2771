"""The interfaces that metrics, hooks and loops use beyond MMEngine's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from torch import nn


class ModelBoundMetric(BaseMetric):
    """A metric that receives the model from `RuntimeInfoHook` before each evaluation."""

    def bind(self, model: nn.Module, dataset_size: int) -> None:
        raise NotImplementedError


class TrainingDataHook(Hook):
    """A hook that `FGRegRunner` calls while the training data can still be changed."""

    def before_build_train_loop(self, runner: Any) -> None:
        raise NotImplementedError


class SelfLoggingLoop:
    """A training loop that logs its own losses, so that `RuntimeInfoHook` reads none."""


@contextmanager
def wrap_gradient_clipping(wrapper: Any, call: Callable) -> Iterator[None]:
    """Route an optimizer wrapper's clipping through `call(clip, *args, **kwargs)` in this block."""
    if not wrapper.clip_grad_kwargs:
        yield
        return
    clip = wrapper.clip_func
    wrapper.clip_func = partial(call, clip)
    try:
        yield
    finally:
        wrapper.clip_func = clip
