"""Stops a run that has diverged, before its weights replace a good checkpoint."""

from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

from ..errors import DivergenceError
from .work_dir import WorkDir

# A loss scaler skips the steps that overflow, and finds a scale that fits in far fewer than these.
MAX_SKIPPED_STEPS = 50


def _find_non_finite(weights: dict) -> list[str]:
    return [
        name
        for name, value in weights.items()
        if isinstance(value, torch.Tensor) and not value.isfinite().all()
    ]


class DivergenceHook(Hook):
    """Watches the losses that are logged anyway, and so adds no read from the device to a step."""

    priority = 'HIGH'

    def __init__(self) -> None:
        self._mask_names: list[str] = []
        self._losses: Any = None

    def before_train(self, runner: Any) -> None:
        self._mask_names = _find_non_finite(runner.classifier.state_dict())  # infinite by design

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        history = runner.message_hub.log_scalars.get('train/loss')
        if history is None or history.data[0] is self._losses:  # the fast path logs in bulk
            return
        self._losses = history.data[0]
        if np.isfinite(self._losses[-1]):
            return
        self._check_weights(runner, runner.classifier.state_dict())
        steps = min(MAX_SKIPPED_STEPS, runner.max_iters)
        if (~np.isfinite(self._losses[-steps:])).sum() == steps:
            self._raise_divergence(runner, f'the loss has been NaN or infinite for {steps} steps')

    def after_train_epoch(self, runner: Any) -> None:
        self._check_weights(runner, runner.classifier.state_dict())

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._check_weights(runner, checkpoint['state_dict'])

    def _check_weights(self, runner: Any, weights: dict) -> None:
        if names := [name for name in _find_non_finite(weights) if name not in self._mask_names]:
            self._raise_divergence(runner, f'{names[0]} is NaN or infinite')

    @staticmethod
    def _raise_divergence(runner: Any, reason: str) -> None:
        last = WorkDir(runner.work_dir).find_latest_checkpoint()
        raise DivergenceError(
            f'Training diverged by step {runner.iter + 1}, in epoch {runner.epoch + 1}: {reason}. '
            'Train again with a lower optim_wrapper.optimizer.lr, or with optim_wrapper.clip_grad.'
            + (f' The last good checkpoint is {last}' if last else '')
        )
