"""Steps SGD, Adam and AdamW with their fused kernels, on as few parameter groups as possible."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...patches.amp import init_momentum_buffers

FUSED_DEVICES = ('cpu', 'cuda')
SCALER_FLAG = '_step_supports_amp_scaling'


def match_state_strides(optimizer: Optimizer) -> None:
    """Give each state tensor its weight's strides, since fused kernels iterate in memory order."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            has_same_shape = isinstance(value, torch.Tensor) and value.shape == weight.shape
            if has_same_shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def can_fuse(optimizer: Optimizer) -> bool:
    return type(optimizer) in (SGD, Adam, AdamW) and all(
        group.get('foreach') is None
        and group.get('fused') is not False
        and not group.get('dampening')
        and all(weight.device.type in FUSED_DEVICES for weight in group['params'])
        for group in optimizer.param_groups
    )


def _merge_groups(optimizer: Optimizer) -> list[dict]:
    """Merge equal groups: `paramwise_cfg` makes one per weight, and each costs a kernel launch."""
    settings: list[dict] = []
    merged: list[dict] = []
    for group in optimizer.param_groups:
        hyperparameters = {name: group[name] for name in optimizer.defaults}
        if hyperparameters not in settings:
            settings.append(hyperparameters)
            merged.append(hyperparameters | {'params': [], 'fused': True})
        merged[settings.index(hyperparameters)]['params'] += group['params']
    return merged


@contextmanager
def fuse_optimizer(optimizer: Optimizer) -> Iterator[None]:
    """Merge and fuse groups inside `step` only, so schedulers and checkpoints see the originals."""
    match_state_strides(optimizer)
    if not can_fuse(optimizer):
        yield
        return
    for weight, state in optimizer.state.items():
        if 'step' in state:
            state['step'] = state['step'].to(weight.device)
    original_groups: list[list[dict]] = []

    def replace_groups(*_: Any) -> None:
        original_groups.append(optimizer.param_groups)
        optimizer.param_groups = _merge_groups(optimizer)
        init_momentum_buffers(optimizer)

    def restore_groups(*_: Any) -> None:
        if original_groups:
            optimizer.param_groups = original_groups.pop()

    with ExitStack() as stack:
        stack.callback(restore_groups)
        stack.enter_context(optimizer.register_step_pre_hook(replace_groups))
        stack.enter_context(optimizer.register_step_post_hook(restore_groups))
        # With this flag a GradScaler leaves overflow to the kernel, and does not synchronize.
        if not hasattr(optimizer, SCALER_FLAG):
            setattr(optimizer, SCALER_FLAG, True)
            stack.callback(delattr, optimizer, SCALER_FLAG)
        yield
