"""Logs statistics of the last classifier during training."""

from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor, nn

from ...errors import ConfigError
from ...nn.acad import CHARACTERISTICS, ACADClassifier
from .history import PREFIX, log_scalars

PERCENTILES = (0, 5, 25, 50, 75, 95, 100)
MAX_FEATURE_ROWS = 64
MIN_INTERVAL, MAX_RECORDS = 25, 400


def _find_classifier(model: nn.Module) -> Any:
    head = getattr(model.module if is_model_wrapper(model) else model, 'head', None)
    layers = list(head.modules()) if isinstance(head, nn.Module) else []
    for layer_type in (ACADClassifier, nn.Linear):
        if matches := [layer for layer in layers if isinstance(layer, layer_type)]:
            return matches[-1]
    return None


class _FeatureRecorder:
    """Copy a layer's input into a buffer in place, which also works in a compiled step."""

    def __init__(self, linear: nn.Linear) -> None:
        self.rows = linear.weight.new_empty(MAX_FEATURE_ROWS, linear.in_features)
        # CUDA graphs are skipped for a step that writes to any other kind of tensor.
        torch._dynamo.mark_static_address(self.rows)

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if module.training and inputs and inputs[0].shape[1:] == self.rows.shape[1:]:
            features = inputs[0].detach()[:MAX_FEATURE_ROWS]
            self.rows[: len(features)].copy_(features)


@HOOKS.register_module()
class DiagnosticsHook(Hook):
    """Log the statistics of the ACAD paper's Figs. 3, 8 and 9 to the visualizer, as scalars.

    For any head, these are the mean and standard deviation of the last classifier's features and
    weight; ACAD adds a1..a3 and drop probabilities. Only a logged step synchronizes the device.

    Args:
        interval: Steps between records. By default 25, or more so that a run has 400 records.
            0 disables the hook, as MMEngine cannot remove a third-party default hook.
    """

    def __init__(self, interval: int | None = None) -> None:
        if interval is not None and interval < 0:
            raise ConfigError(f"DiagnosticsHook's interval must be at least 0, got {interval}.")
        self.interval = interval
        self._classifier: Any = None

    def before_train(self, runner: Runner) -> None:
        self.after_train(runner)  # an earlier run may have stopped on an error
        # Every process records, so that all compile the same step.
        self._classifier = layer = None if self.interval == 0 else _find_classifier(runner.model)
        if layer is not None:
            self._linear = layer.fc if isinstance(layer, ACADClassifier) else layer
            self._recorder = _FeatureRecorder(self._linear)
            self._handle = layer.register_forward_pre_hook(self._recorder)
        self._interval = self.interval or max(MIN_INTERVAL, runner.max_iters // MAX_RECORDS)

    def after_train(self, runner: Runner) -> None:
        if self._classifier is not None:
            self._handle.remove()
        self._classifier = None

    def _is_logged(self, runner: Runner) -> bool:
        step = runner.iter + 1
        is_due = step % self._interval == 0 or step in (1, runner.max_iters)
        return is_due and self._classifier is not None and is_main_process()

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._is_logged(runner):
            self._recorder.rows.fill_(torch.nan)  # marks the rows that the batch does not fill

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._is_logged(runner):
            scalars = {PREFIX + name: float(x) for name, x in self._compute_statistics().items()}
            log_scalars(runner, scalars, runner.iter + 1)

    @torch.no_grad()
    def _compute_statistics(self) -> dict[str, Any]:
        classifier = self._classifier
        values: dict[str, Any] = {}
        features = self._recorder.rows[self._recorder.rows[:, 0].isfinite()]
        for name, tensor in (('features', features), ('weight', self._linear.weight)):
            if tensor.numel():
                values |= {f'{name}_mean': tensor.mean(), f'{name}_std': tensor.std(correction=0)}
        if not isinstance(classifier, ACADClassifier):
            return values
        for name, alpha in classifier.alpha.items():
            values[f'a{CHARACTERISTICS.index(name) + 1}'] = alpha.detach()
        if len(features):
            rates = (
                classifier.compute_drop_rate(classifier.compute_attention(features))
                .float()
                .cpu()
                .numpy()
            )
            rates = np.sort(rates, axis=None)
            values['drop_mean'] = rates.mean()
            values |= {f'drop_p{p}': rates[(rates.size - 1) * p // 100] for p in PERCENTILES}
        return values
