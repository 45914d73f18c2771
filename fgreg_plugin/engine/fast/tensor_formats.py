"""Selects channels-last and bf16 wherever they are correct, and leaves checkpoints unchanged."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.dist import is_distributed
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.optim import AmpOptimWrapper
from mmpretrain.models import ImageClassifier
from torch import Tensor, nn

from ...patches.amp import has_fast_bf16
from .cpu_kernels import has_buffer_overrun

_active_formats: dict[nn.Module, torch.memory_format] = {}


def _get_convolutions(model: nn.Module) -> list[nn.Conv2d]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def _convert_weights(model: nn.Module, memory_format: torch.memory_format) -> None:
    # DDP scrambles the gradient of a weight whose strides have changed since it was wrapped.
    # Convolutions also follow their input's format, at the cost of copying the weight.
    if is_distributed():
        return
    # `model.to` would reject a 5-D weight, and is overridden by MMEngine.
    for conv in _get_convolutions(model):
        for weight in conv.parameters(recurse=False):
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=memory_format)


@torch.no_grad()
def _run_trial_pass(classifier: Any, example: Tensor, memory_format: torch.memory_format) -> None:
    modes = {module: module.training for module in classifier.modules()}
    try:
        inputs = classifier.data_preprocessor({'inputs': example.expand(2, -1, -1, -1)})['inputs']
        classifier.eval()
        classifier(inputs.to(memory_format=memory_format), mode='tensor')
    finally:
        for module, is_training in modes.items():  # a hook may have frozen some
            module.training = is_training


def _supports_channels_last(classifier: Any, example: Tensor, is_training: bool) -> bool:
    for conv in _get_convolutions(classifier) if is_training else ():
        if has_buffer_overrun(conv):
            print_log(f'Fast path: {conv} has too few channels for channels last.', 'current')
            return False
    try:
        _convert_weights(classifier, torch.channels_last)
        _run_trial_pass(classifier, example, torch.channels_last)
    except RuntimeError as error:  # a `view` that needs contiguous memory
        print_log(f'Fast path: the model does not run with channels last ({error})', 'current')
        return False
    return True


@contextmanager
def use_fastest_memory_format(
    classifier: Any, example: Tensor, *, channels_last: bool, is_training: bool
) -> Iterator[torch.memory_format]:
    """Convert the weights temporarily, and yield the memory format for the model's inputs."""
    if classifier in _active_formats:  # validation inside training
        yield _active_formats[classifier]
        return
    try:
        channels_last = channels_last and _supports_channels_last(classifier, example, is_training)
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        _convert_weights(classifier, memory_format)
        # DDP warns of 1x1 weights, which are the same memory in both formats.
        warnings.filterwarnings('ignore', 'Grad strides do not match bucket view strides')
        yield _active_formats.setdefault(classifier, memory_format)
    finally:
        _active_formats.pop(classifier, None)
        _convert_weights(classifier, torch.contiguous_format)


class ContiguousCheckpointHook(Hook):
    """Saves contiguous tensors: a fused optimizer misreads state strided unlike its weight."""

    priority = 'LOWEST'

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        weights = [checkpoint.get(key, {}) for key in ('state_dict', 'ema_state_dict')]
        for tensors in (*weights, *checkpoint.get('optimizer', {}).get('state', {}).values()):
            for name, value in tensors.items():
                if isinstance(value, Tensor):
                    tensors[name] = value.contiguous()


def _has_wrong_bf16_gradient(classifier: Any, example: Tensor) -> bool:
    """Detect a padded convolution of a map narrower than its stride, which oneDNN gets wrong."""
    if classifier.data_preprocessor.device.type != 'cpu':
        return False
    is_too_narrow = []

    def check_width(conv: Any, inputs: tuple) -> None:
        is_too_narrow.append(inputs[0].shape[-1] < conv.stride[-1])

    with ExitStack() as hooks:
        for conv in _get_convolutions(classifier):
            if conv.padding != (0, 0):
                hooks.enter_context(conv.register_forward_pre_hook(check_width))
        _run_trial_pass(classifier, example, torch.contiguous_format)
    return any(is_too_narrow)


def _check_bf16_gradient(runner: Any, example: Tensor) -> bool:
    """Return whether bf16 is safe. If it is not, warn, and switch an AMP wrapper to fp32."""
    if not _has_wrong_bf16_gradient(runner.classifier, example):
        return True
    runner.logger.warning('Training in fp32, since a feature map is too narrow for bf16 on a CPU.')
    if isinstance(runner.optim_wrapper, AmpOptimWrapper):
        runner.optim_wrapper.cast_dtype = torch.float32
    return False


def select_bf16(runner: Any, requested: bool | None, example: Tensor) -> bool:
    """Return whether the step needs its own bf16 autocast. An AMP wrapper provides one already."""
    if has_amp := isinstance(runner.optim_wrapper, AmpOptimWrapper):
        requested = runner.optim_wrapper.cast_dtype == torch.bfloat16
    is_requested = has_fast_bf16() if requested is None else requested
    if not (is_requested and _check_bf16_gradient(runner, example)):
        return False
    runner.logger.info('Fast path: training in bf16. Evaluation stays in fp32.')
    return not has_amp


class Bf16GuardHook(Hook):
    """Gives MMEngine's own training loops the check of `select_bf16`, on their first batch."""

    _is_checked = False

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        is_bf16 = getattr(runner.optim_wrapper, 'cast_dtype', None) == torch.bfloat16
        if is_bf16 and not self._is_checked and isinstance(runner.classifier, ImageClassifier):
            self._is_checked = True
            _check_bf16_gradient(runner, data_batch['inputs'][0])
