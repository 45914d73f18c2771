"""Distributed runs on CPUs, and on machines that share no disk, which MMEngine does not support."""

import atexit
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS

from ..checkpoints import Checkpoint
from ..errors import UsageError

EVALUATION_TIMEOUT = timedelta(days=7)


def init_process_group(launcher: str, env_cfg: dict) -> None:
    """Join the other processes, unless this one runs alone or has joined them already."""
    if launcher == 'none' or dist.is_distributed():
        return
    dist_cfg = env_cfg.get('dist_cfg', {})
    if launcher != 'pytorch' or get_device() != 'cpu':
        dist.init_dist(launcher, **dist_cfg)
        return
    timeout = dist_cfg.get('timeout')
    torch.distributed.init_process_group('gloo', timeout=timeout and timedelta(seconds=timeout))
    # Gloo's threads need the GIL to free their last tensors, and abort the process if Python is
    # already finalizing. They cannot be joined while a wrapped model lives.
    atexit.register(time.sleep, 0.3)


def wrap_for_cpu(
    model: torch.nn.Module, wrapper_cfg: dict | None, find_unused_parameters: bool
) -> torch.nn.Module:
    """Wrap a model with MMEngine's defaults, without `device_ids`."""
    if wrapper_cfg is None:
        wrapper_cfg = {'broadcast_buffers': False, 'find_unused_parameters': find_unused_parameters}
    return MODEL_WRAPPERS.build(
        {'type': MMDistributedDataParallel, **wrapper_cfg}, default_args={'module': model}
    )


def share_checkpoint(source: str | Path | None) -> Checkpoint | None:
    """Read a checkpoint in the first process that has one, and send it to all the others."""
    if not dist.is_distributed():
        return Checkpoint(source) if source else None
    exists = bool(source) and ('://' in str(source) or Path(source or '').expanduser().exists())
    flags = dist.all_gather_object(exists)
    reader, results = flags.index(True) if any(flags) else 0, list[Any]([None])
    if '://' in str(source):  # MMEngine's download waits for every process
        return Checkpoint(str(source))
    if dist.get_rank() == reader and source:
        try:
            results[0] = checkpoint = Checkpoint(source)
            with suppress(UsageError):  # these read files beside the checkpoint, and are cached
                _ = checkpoint.data_record, checkpoint.config
        except UsageError as error:
            results[0] = error  # raised in every process, or the others would wait for this one
    dist.broadcast_object_list(results, reader)
    if isinstance(results[0], UsageError):
        raise results[0]
    return results[0]


def owns_work_dir(log_directory: Path) -> bool:
    """Return whether this process is the first of those that see its work directory.

    The main process must have just created `log_directory`, which those on its disk then see.
    """
    location = None if log_directory.is_dir() else (socket.gethostname(), log_directory)
    return dist.all_gather_object(location).index(location) == dist.get_rank()


class EvaluationBarrierHook(Hook):
    """Waits for the slowest process after a loop's last batch, longer than NCCL's ten minutes."""

    def __init__(self) -> None:
        self._group: Any = torch.distributed.new_group(backend='gloo', timeout=EVALUATION_TIMEOUT)

    def _after_iter(
        self, runner: Any, batch_idx: int, *args: Any, mode: str, **kwargs: Any
    ) -> None:
        if mode != 'train' and batch_idx + 1 == len(getattr(runner, f'{mode}_dataloader')):
            torch.distributed.barrier(self._group)
