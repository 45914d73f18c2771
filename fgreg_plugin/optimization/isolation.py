"""Context managers that change process-wide state and restore it on exit."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_HEAP_BLOCK_BYTES = 2**25  # the upper limit of glibc's dynamic mmap threshold


def _override_attribute(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def disable_tf32(device: torch.device | str) -> Iterator[None]:
    """Run an accelerator's convolutions and matrix products in IEEE fp32. No effect on a CPU."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = (cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as stack:
        if torch.device(device).type != 'cpu':
            for operation in operations:
                stack.callback(setattr, operation, 'fp32_precision', operation.fp32_precision)
            # The legacy flags, which `cudnn.flags()` reads, raise if they contradict
            # `fp32_precision`. So they are set too, unless the caller's already contradict it.
            with suppress(RuntimeError):
                _override_attribute(stack, cudnn, 'allow_tf32', False)
            with suppress(RuntimeError):
                precision = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision('highest')
            for operation in operations:
                operation.fp32_precision = 'ieee'
        yield


@contextmanager
def isolate_global_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, enable autograd, and disable autocast and TF32."""
    accelerators = [] if device.type == 'cpu' else [device]
    with (
        ExitStack() as stack,
        torch.random.fork_rng(accelerators, device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        disable_tf32(device),
    ):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
            # Autotuning would restart whenever the batch size changes.
            _override_attribute(stack, torch.backends.cudnn, 'benchmark', False)
        yield


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep glibc from unmapping freed activations, which the next pass would page in again."""
    with ExitStack() as stack:
        if platform.libc_ver()[0] == 'glibc':
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
            mallopt(M_TRIM_THRESHOLD, 2**30)
            stack.callback(mallopt, M_TRIM_THRESHOLD, 2 * MAX_HEAP_BLOCK_BYTES)
        yield
