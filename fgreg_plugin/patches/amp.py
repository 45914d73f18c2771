"""Mixed precision on a CPU, where MMEngine's wrapper asserts a GPU, and with fused SGD."""

import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine import optim
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.registry import OPTIM_WRAPPERS


def has_fast_bf16() -> bool:
    """Return whether the device has bf16 units. On AVX2, emulation is 10x slower than fp32."""
    if get_device() != 'cpu':
        return get_device() == 'cuda' and torch.cuda.is_bf16_supported(including_emulation=False)
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # On other x86 processors oneDNN may report bf16, but emulate it or lack a backward pass.
    return torch.cpu._is_avx512_bf16_supported() or platform.machine() in ('aarch64', 'arm64')


def init_momentum_buffers(optimizer: torch.optim.Optimizer) -> None:
    """Zero-fill missing buffers, which fused SGD cannot create after step 1 or on overflow.

    Without dampening, a first step from zeros equals SGD's own first step.
    """
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        if group.get('fused') and group['momentum']:
            for weight in group['params']:
                if weight.grad is not None and 'momentum_buffer' not in optimizer.state[weight]:
                    optimizer.state[weight]['momentum_buffer'] = torch.zeros_like(weight)


def check_cpu_amp() -> bool:
    """Return whether the CPU has fast bf16, and log a warning if not."""
    if has_fast_bf16():
        return True
    print_log('This CPU has no fast bf16, so AMP runs in fp32.', 'current', logging.WARNING)
    return False


@OPTIM_WRAPPERS.register_module(force=True)
class AmpOptimWrapper(optim.AmpOptimWrapper):
    """Extend MMEngine's wrapper to the CPU, where `dtype` defaults to bf16 if that is fast."""

    def __init__(self, loss_scale: Any = 'dynamic', dtype: Any = None, **kwargs: Any) -> None:
        self._is_on_cpu = get_device() == 'cpu'
        if not self._is_on_cpu:
            super().__init__(loss_scale=loss_scale, dtype=dtype, **kwargs)
            return
        optim.OptimWrapper.__init__(self, **kwargs)
        dtype = dtype or ('bfloat16' if check_cpu_amp() else 'float32')
        self.cast_dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        self._scale_update_param = loss_scale if isinstance(loss_scale, float) else None
        scaler_options = loss_scale if isinstance(loss_scale, dict) else {}
        if self._scale_update_param is not None:
            scaler_options = {'init_scale': loss_scale}
        needs_scaling = self.cast_dtype == torch.float16
        self.loss_scaler = torch.amp.GradScaler(
            'cpu', **{'enabled': needs_scaling, **scaler_options}
        )

    def step(self, **kwargs: Any) -> None:
        init_momentum_buffers(self.optimizer)
        super().step(**kwargs)

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        if not self._is_on_cpu:
            with super().optim_context(model):
                yield
            return
        is_half = self.cast_dtype in (torch.float16, torch.bfloat16)
        autocast = torch.autocast('cpu', self.cast_dtype if is_half else None, enabled=is_half)
        with optim.OptimWrapper.optim_context(self, model), autocast:
            yield
