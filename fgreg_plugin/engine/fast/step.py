"""One training or prediction step on a `Batch`, with no `DataSample` per image."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from math import gcd
from typing import Any

import torch
from mmengine.hooks import LoggerHook
from mmpretrain.models import LabelSmoothLoss
from torch import Tensor

from ...datasets.fast import Batch
from ...models import get_branch_labels
from ...optimization.out_of_memory import BatchSplitter
from .cuda_graph import GraphedStep
from .fused_optimizer import can_fuse

GRAPH_DEVICE = 'cuda'


@dataclass
class BatchLabels:
    """Replaces all `DataSample`s of a batch, whose labels `ClsHead` would concatenate."""

    gt_label: Tensor

    def __contains__(self, name: str) -> bool:
        return name == 'gt_label'


def _preprocess_inputs(classifier: Any, batch: Batch, memory_format: torch.memory_format) -> Tensor:
    inputs = classifier.data_preprocessor({'inputs': batch['inputs']})['inputs']
    # Not `contiguous`, for which a one-channel image is in both formats at once.
    return inputs.to(memory_format=memory_format)


class PredictStep:
    """Computes the results of `ClsHead.predict`, as the plain dicts that an evaluator takes."""

    def __init__(self, runner: Any, memory_format: torch.memory_format, amp: bool) -> None:
        self._classifier, self._memory_format, self._amp = runner.classifier, memory_format, amp
        self._splitter = BatchSplitter(runner.logger.warning)

    def _predict_chunk(self, inputs: Tensor) -> list[dict]:
        head = self._classifier.head
        with torch.autocast(inputs.device.type, enabled=self._amp):
            features = self._classifier.extract_feat(inputs)
            if hasattr(head, 'prediction_logits'):
                logits, branches = head.prediction_logits(features)
            else:
                logits, branches = head(features), {}
        scores = logits.float().softmax(1).cpu()
        # Cloned, since gathering the results would pickle the whole batch for each view of it.
        columns: dict[str, Any] = {
            'pred_label': map(Tensor.clone, scores.argmax(1, keepdim=True)),
            'pred_score': map(Tensor.clone, scores),
            'num_classes': [scores.shape[1]] * len(scores),
        }
        if branches:
            columns['branch_labels'] = get_branch_labels(branches)
        return [dict(zip(columns, row)) for row in zip(*columns.values())]

    def __call__(self, batch: Batch) -> list[dict]:
        inputs = _preprocess_inputs(self._classifier, batch, self._memory_format)
        chunks = self._splitter.map_chunks(lambda s: self._predict_chunk(inputs[s]), len(inputs))
        results = chain.from_iterable(chunks)
        rows = zip(batch.get_metainfo(), batch['labels'].cpu()[:, None], results)
        return [info | {'gt_label': label.clone()} | result for info, label, result in rows]


def _find_graph_incompatibility(runner: Any, trust_code: bool) -> str | None:
    wrapper, compile_cfg = runner.optim_wrapper, runner.cfg.get('compile')
    if runner.model is not runner.classifier:
        return 'training is distributed'
    if wrapper._accumulative_counts != 1:
        return 'it accumulates gradients'
    if not can_fuse(wrapper.optimizer):
        return 'the optimizer is not a fused SGD, Adam or AdamW'
    if compile_cfg and not (trust_code and compile_cfg is True):  # which hides the code that runs
        return 'it is compiled'
    return None


class TrainStep:
    """Computes MMEngine's `train_step` without synchronizing with the device."""

    def __init__(
        self, runner: Any, memory_format: torch.memory_format, bf16: bool, cuda_graph: bool | str
    ) -> None:
        self._model, self._classifier = runner.model, runner.classifier
        self._wrapper, self._memory_format, self._bf16 = runner.optim_wrapper, memory_format, bf16
        self._batch_size = runner.train_dataloader.batch_size or 0
        self._compiled = self._compute_losses
        if setting := runner.cfg.get('compile'):
            options = setting if isinstance(setting, dict) else {}
            self._compiled = torch.compile(self._compute_losses, **options)
        self.graph: GraphedStep | None = None
        if not cuda_graph or self._classifier.data_preprocessor.device.type != GRAPH_DEVICE:
            return
        trust_code = cuda_graph == 'force'
        if reason := _find_graph_incompatibility(runner, trust_code):
            runner.logger.info(f'Fast path: the step runs without a CUDA graph: {reason}.')
        else:
            self.graph = GraphedStep(
                self._update_weights, self._model, self._wrapper, trust_code=trust_code
            )

    def _compute_losses(self, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return self._model(inputs, [BatchLabels(targets)], mode='loss')

    def _prepare_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the normalized inputs and their labels or soft targets, after Mixup or CutMix."""
        preprocessor, head = self._classifier.data_preprocessor, self._classifier.head
        inputs = _preprocess_inputs(self._classifier, batch, self._memory_format)
        # Given labels, LabelSmoothLoss would synchronize to check them before one-hot encoding.
        is_smoothed = isinstance(head.loss_module, LabelSmoothLoss) and not head.cal_acc
        if not (preprocessor.to_onehot or (is_smoothed and preprocessor.num_classes)):
            return inputs, batch['labels']
        scores = inputs.new_zeros(len(inputs), preprocessor.num_classes)
        scores.scatter_(1, batch['labels'][:, None], 1)
        if preprocessor.batch_augments is None or not preprocessor.to_onehot:
            return inputs, scores
        return preprocessor.batch_augments(inputs, scores)

    def clip_gradients(self, clip: Callable, *args: Any, **kwargs: Any) -> None:
        """Call `clip` and keep the norm, which the optimizer wrapper would read in every step."""
        if (norm := clip(*args, **kwargs)) is not None:
            self._outputs[self._wrapper.grad_name] = norm

    def _update_weights(self, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        # An epoch's last, short batch is not worth a second compilation.
        forward = self._compute_losses if len(inputs) < self._batch_size else self._compiled
        with (
            torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._bf16),
            self._wrapper.optim_context(self._model),
        ):
            losses = forward(inputs, targets)
        loss, outputs = self._classifier.parse_losses(losses)
        self._outputs = {name: value.detach() for name, value in outputs.items()}
        self._wrapper.update_params(loss)
        return self._outputs

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        inputs, targets = self._prepare_batch(batch)  # eager, since Mixup draws on the host
        if self.graph and len(inputs) >= self._batch_size:
            return self.graph(inputs, targets)
        return self._update_weights(inputs, targets)


class DeferredLog:
    """Buffers each step's losses on the device, and reads them just before the logger does."""

    def __init__(self, runner: Any) -> None:
        self._hub = runner.message_hub
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval, self._last_step = gcd(*intervals) or 100, len(runner.train_dataloader)
        self._pending: list[tuple[str, Tensor]] = []

    def add_outputs(self, step: int, outputs: dict[str, Tensor]) -> None:
        self._pending += outputs.items()
        if step in (1, self._last_step) or step % self._interval == 0:
            names, tensors = zip(*self._pending)
            for name, value in zip(names, torch.stack(tensors).tolist()):
                self._hub.update_scalar(f'train/{name}', value)
            self._pending.clear()
