"""Builds a model without drawing the random weights that a checkpoint would replace."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

# Random fills, and the steps of `trunc_normal_` that follow one.
SKIPPED_FUNCTIONS = frozenset(
    ('kaiming_uniform_', 'normal_', 'uniform_', 'erfinv_', 'mul_', 'add_', 'clamp_')
)


class SkipParameterInitialization(TorchFunctionMode):
    """Leaves the parameters built in this thread uninitialized. Every one must then be loaded.

    Unlike on the meta device, buffers and other tensors that no checkpoint holds get their values.
    """

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get('tensor')
        if isinstance(target, nn.Parameter) and function.__name__ in SKIPPED_FUNCTIONS:
            return target
        return function(*args, **kwargs)
