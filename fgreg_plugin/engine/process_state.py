"""Keeps a run from changing its caller's process."""

import io
import multiprocessing
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.device import utils as device_utils
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

from ..errors import UsageError
from ..signals import handle_signals


def _restore_instances(manager: Any, earlier: dict) -> None:
    for name, instance in manager._instance_dict.items():
        for handler in instance.handlers if manager is MMLogger and name not in earlier else ():
            handler.close()  # MMEngine never closes a log file
    manager._instance_dict.clear()
    manager._instance_dict.update(earlier)


@contextmanager
def _escape_unencodable_text(stream: io.TextIOWrapper) -> Iterator[None]:
    errors = stream.errors
    stream.reconfigure(errors='backslashreplace')
    try:
        yield
    finally:
        with suppress(OSError):  # it flushes, perhaps into a closed pipe
            stream.reconfigure(errors=errors)


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the random generators, MMEngine's loggers and the settings that a Runner changes."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as stack, torch.random.fork_rng(devices), handle_signals():
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        stack.callback(torch._C._set_deterministic_algorithms, is_deterministic)
        for name in ('benchmark', 'deterministic'):
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not fail to print
            stack.enter_context(_escape_unencodable_text(sys.stdout))
        for manager in (MMLogger, MessageHub, DefaultScope, Visualizer):
            stack.callback(_restore_instances, manager, dict(manager._instance_dict))
        yield


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device for 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', if this machine has it."""
    if device == 'auto':
        return torch.device(device_utils.get_device())
    if not re.fullmatch(r'cpu|mps|cuda(:\d{1,2})?', str(device)):
        raise UsageError(f'`device` must be auto, cpu, cuda, cuda:N or mps, got {device!r}.')
    resolved = torch.device(device)
    if (resolved.index or 0) >= (count := torch.get_device_module(resolved).device_count()):
        raise UsageError(f'`device` is {device}, but torch finds {count} {resolved.type} devices.')
    return resolved


@contextmanager
def select_device(device: str | torch.device) -> Iterator[None]:
    """Make `device` the one that MMEngine's `get_device` returns."""
    resolved = resolve_device(device)
    with ExitStack() as stack:
        stack.callback(setattr, device_utils, 'DEVICE', device_utils.DEVICE)
        device_utils.DEVICE = resolved.type
        if resolved.index is not None:
            stack.enter_context(torch.cuda.device(resolved))
        yield


def _expand_home(value: Any) -> Any:
    is_path = isinstance(value, str | os.PathLike) and os.fspath(value).startswith('~/')
    return os.path.expanduser(value) if is_path else value


def isolate_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run an API function on its `device` keyword, with `~` expanded, and restore the process."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        device: Any = kwargs.get('device', 'auto')
        if ':' in str(device) and kwargs.get('launcher', 'none') != 'none':
            raise UsageError(f'Each process has its own GPU, so `device` cannot be {device}.')
        with select_device(device), preserve_process_state():
            return function(
                *map(_expand_home, args), **{k: _expand_home(v) for k, v in kwargs.items()}
            )  # type: ignore[arg-type]

    return call
