"""Saves checkpoints atomically, and with only the types that plain `torch.load` accepts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import hooks
from mmengine.fileio import LocalBackend, register_backend
from mmengine.logging import HistoryBuffer
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..files import write_atomically


def restore_log_history(checkpoint: dict) -> None:
    """Rebuild the `HistoryBuffer` objects that `CheckpointHook` saved as tensors."""
    message_hub = checkpoint.get('message_hub')
    for key, tensors in checkpoint.pop('log_history', {}).items():
        if message_hub and not tensors[0].is_meta:
            message_hub['log_scalars'][key] = HistoryBuffer(*(t.cpu().numpy() for t in tensors))
            message_hub['resumed_keys'][key] = True


@register_backend('atomic_local', force=True)
class AtomicLocalBackend(LocalBackend):
    """Writes each local file atomically."""

    def put(self, obj: bytes, filepath: str | Path) -> None:
        write_atomically(Path(filepath), obj)


class _DeferredRemovalBackend(LocalBackend):
    def __init__(self) -> None:
        self.removed_paths: list[str] = []

    def remove(self, filepath: str) -> None:
        self.removed_paths.append(filepath)


@HOOKS.register_module(force=True)
class CheckpointHook(hooks.CheckpointHook):
    """Write each checkpoint atomically, and only then remove the old ones."""

    file_backend: Any = None  # set in `before_train`, which `Runner.val` does not call
    backend_args: dict | None

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        # These paths come from the resumed checkpoint, and MMEngine removes the files they name:
        # in a copied work directory, that would be the original run's best model.
        if getattr(self, 'best_ckpt_path', None):
            self.best_ckpt_path: str | None = self._rebase_path(self.best_ckpt_path)
        for key, path in getattr(self, 'best_ckpt_path_dict', {}).items():
            self.best_ckpt_path_dict[key] = self._rebase_path(path)

    def _rebase_path(self, best_path: str | None) -> str | None:
        name = Path(best_path or '').name
        return self.file_backend.join_path(self.out_dir, name) if name.startswith('best_') else None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Remove what `weights_only` rejects in scripts such as MMPretrain's `publish_model.py`."""
        message_hub = checkpoint['message_hub']
        scalars, message_hub['log_scalars'] = message_hub['log_scalars'], {}
        for key, buffer in scalars.items():
            checkpoint.setdefault('log_history', {})[key] = [*map(torch.tensor, buffer.data)]
        resumed_keys = message_hub['resumed_keys']  # the live message hub's own dict
        message_hub['resumed_keys'] = {k: v for k, v in resumed_keys.items() if k not in scalars}
        for key, value in message_hub['runtime_info'].items():
            if isinstance(value, np.generic):  # such as a metric's best score
                message_hub['runtime_info'][key] = value.item()
        for state in checkpoint.get('param_schedulers', ()):
            if isinstance(state, dict):
                state.pop('anneal_func', None)  # a one-cycle scheduler sets it in `__init__`

    @contextmanager
    def _save_atomically(self) -> Iterator[None]:
        if type(self.file_backend) is not LocalBackend:  # remote storage, or a nested call
            yield
            return
        original = self.file_backend, self.backend_args
        deferred = _DeferredRemovalBackend()
        self.file_backend, self.backend_args = deferred, {'backend': 'atomic_local'}
        try:
            yield
        finally:
            self.file_backend, self.backend_args = original
        retained_paths = {self.last_ckpt, getattr(self, 'best_ckpt_path', None)}
        retained_paths.update(getattr(self, 'best_ckpt_path_dict', {}).values())
        for path in set(deferred.removed_paths) - retained_paths:
            self.file_backend.remove(path)

    def _save_checkpoint(self, runner: Runner) -> None:
        # MMEngine's last step writes the path as UTF-8. `WorkDir` resumes without that pointer.
        with self._save_atomically(), suppress(UnicodeEncodeError):
            super()._save_checkpoint(runner)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        with self._save_atomically():
            super()._save_best_checkpoint(runner, metrics)
