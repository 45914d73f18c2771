"""Passes the training progress to modules, and the model to metrics."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mmengine import hooks
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..models import ACADClsHead, SPSMidLevelHead, complete_head
from ..nn import TrainingAwareModule
from .extension_points import ModelBoundMetric, SelfLoggingLoop
from .provenance import ProvenanceHook, StockProvenanceHook
from .runner import FGRegRunner


@HOOKS.register_module(force=True)
class RuntimeInfoHook(hooks.RuntimeInfoHook):
    """Passes the training progress to modules, and the model to metrics.

    A `TrainingAwareModule` receives the progress before each step. A `ModelBoundMetric` receives
    the model and the dataset's size before each evaluation. Every runner has this hook, so SPS and
    the robustness metric need none of their own.
    """

    _listeners: Sequence[TrainingAwareModule] = ()

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        has_provenance = any(isinstance(hook, ProvenanceHook) for hook in runner.hooks)
        if 'LabelledImages' in repr(runner.cfg) and not has_provenance:
            runner.register_hook(StockProvenanceHook())

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self._listeners = [m for m in runner.model.modules() if isinstance(m, TrainingAwareModule)]
        has_head = any(isinstance(m, ACADClsHead | SPSMidLevelHead) for m in runner.model.modules())
        # Other runners cannot complete a head, but must not train it on the wrong features.
        if has_head and not isinstance(runner, FGRegRunner):
            runner.logger.info(complete_head(deepcopy(runner.cfg)) or 'The head was not checked.')

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        super().before_train_iter(runner, batch_idx, data_batch)
        for module in self._listeners:
            module.set_progress(runner.iter / runner.max_iters, runner.epoch)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        # Reading a loss synchronizes with the device, so the fast loop reads losses in bulk.
        if not isinstance(runner.train_loop, SelfLoggingLoop):
            super().after_train_iter(runner, *args, **kwargs)

    def before_val(self, runner: Runner) -> None:
        super().before_val(runner)
        self._bind_metrics(runner, runner.val_loop)
        # The logger averages anything named 'loss' over its last ten values: here, ten epochs.
        scalars = runner.message_hub.log_scalars
        for key in [key for key in scalars if key.startswith('val/loss/')]:
            del scalars[key]

    def before_test(self, runner: Runner) -> None:
        super().before_test(runner)
        self._bind_metrics(runner, runner.test_loop)

    @staticmethod
    def _bind_metrics(runner: Runner, loop: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        for metric in getattr(getattr(loop, 'evaluator', None), 'metrics', ()):
            if isinstance(metric, ModelBoundMetric):
                metric.bind(model, len(loop.dataloader.dataset))
