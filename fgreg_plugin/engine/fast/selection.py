"""Replaces MMEngine's loops with the fast ones, wherever they give the same result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain
from typing import Any

from mmengine.dataset import default_collate, pseudo_collate
from mmengine.device import get_device
from mmengine.model import BaseModel, MMDistributedDataParallel, is_model_wrapper
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop
from mmpretrain.models import ClsDataPreprocessor, ClsHead, ImageClassifier
from mmpretrain.structures import DataSample
from torch import Tensor

from ...datasets.fast import fit_workers_to_shared_memory
from ...errors import ConfigError
from ...optimization.isolation import disable_tf32
from ...optimization.out_of_memory import BatchSplitter
from .loops import FastOptions, FastTestLoop, FastTrainLoop, FastValLoop
from .tensor_formats import Bf16GuardHook

FAST_LOOPS = {EpochBasedTrainLoop: FastTrainLoop, ValLoop: FastValLoop, TestLoop: FastTestLoop}
LOOP_TYPE_KEYS = ('type', '_scope_', 'by_epoch')
UPSTREAM_CLASSES = (BaseModel, ImageClassifier, ClsHead)
# The classifier's and the head's methods that a fast loop bypasses or calls differently.
TRAINING_METHODS = (('train_step', 'forward', 'loss'), ('loss', '_get_loss'))
EVALUATION_METHODS = (
    ('val_step', 'test_step', 'forward', 'predict'),
    ('predict', '_get_predictions'),
)


def parse_fast_options(setting: Any) -> FastOptions | None:
    """Return the options of a config's `fast` key, or None if it disables the fast path."""
    if setting in (None, True, False):
        return FastOptions() if setting else None
    names = [field.name for field in fields(FastOptions)]
    if not isinstance(setting, dict) or setting.keys() - names:
        raise ConfigError(f'fast must be a bool or a dict of {", ".join(names)}, got {setting!r}.')
    return FastOptions(**setting)


def _find_model_incompatibility(runner: Any, is_training: bool) -> str | None:
    model = runner.classifier
    if is_model_wrapper(runner.model) and type(runner.model) is not MMDistributedDataParallel:
        return f'the model is wrapped in {type(runner.model).__name__}'
    if not isinstance(model, ImageClassifier) or not isinstance(getattr(model, 'head', 0), ClsHead):
        return 'the model is not an ImageClassifier with a single-label head'
    if type(model.data_preprocessor) is not ClsDataPreprocessor:
        return f'the data preprocessor is {type(model.data_preprocessor).__name__}'
    methods = TRAINING_METHODS if is_training else EVALUATION_METHODS
    # A class that overrides one of the methods opts in by defining this attribute itself.
    opt_in = 'takes_batch_labels' if is_training else 'prediction_logits'
    for module, names in zip((model, model.head), methods):
        for name in names:
            owner = next(cls for cls in type(module).__mro__ if name in vars(cls))
            if owner not in UPSTREAM_CLASSES and not vars(owner).get(opt_in):
                return f'{owner.__name__} overrides {name}'
    return None


def _find_data_incompatibility(loader: Any, item: Any) -> str | None:
    collate = getattr(loader, 'collate_fn', None)
    if getattr(collate, 'func', collate) not in (default_collate, pseudo_collate):
        return 'the loader has a custom collate_fn'
    sample: Any = item.get('data_samples') if isinstance(item, dict) else None
    has_only_label = isinstance(sample, DataSample) and sample.keys() == ['gt_label']
    if has_only_label and len(sample.gt_label) == 1 and isinstance(item.get('inputs'), Tensor):
        return None
    return 'an item is not one image with one label'


def _build_fast_loop(runner: Any, loop: Any, loop_cfg: dict, options: FastOptions) -> Any:
    fast_type = FAST_LOOPS.get(type(loop))
    reason: str | None = 'it has no fast equivalent'
    if fast_type:
        reason = _find_model_incompatibility(runner, fast_type is FastTrainLoop)
    item: Any = None if reason or not len(loop.dataloader) else loop.dataloader.dataset[0]
    if (reason := reason or _find_data_incompatibility(loop.dataloader, item)) or not fast_type:
        runner.logger.warning(f'{type(loop).__name__} stays off the fast path: {reason}.')
        return None
    kwargs = {key: value for key, value in loop_cfg.items() if key not in LOOP_TYPE_KEYS}
    kwargs |= {key: getattr(loop, key) for key in ('dataloader', 'evaluator') if hasattr(loop, key)}
    return fast_type(runner, options, item['inputs'], **kwargs)


@contextmanager
def _split_oversized_batches(runner: Any, method_name: str) -> Iterator[None]:
    """Make the classifier's `val_step` or `test_step` retry in chunks when out of memory."""
    classifier, splitter = runner.classifier, BatchSplitter(runner.logger.warning)
    run_step = getattr(classifier, method_name)

    def run_in_chunks(batch: Any) -> list:
        if not isinstance(batch, dict) or batch.keys() != {'inputs', 'data_samples'}:
            return run_step(batch)
        chunks = splitter.map_chunks(
            lambda rows: run_step({key: column[rows] for key, column in batch.items()}),
            len(batch['data_samples']),
        )
        return list(chain.from_iterable(chunks))

    # Another model's batch may have other axes, and another step may append a loss to its outputs.
    upstream_step = getattr(BaseModel, method_name).__get__(classifier)
    if not isinstance(classifier, ImageClassifier) or run_step != upstream_step:
        yield
        return
    setattr(classifier, method_name, run_in_chunks)
    try:
        yield
    finally:
        delattr(classifier, method_name)


def select_loop(runner: Any, loop: Any, loop_cfg: Any) -> Any:
    """Return the fast equivalent of `loop`, which was built from `loop_cfg`, or `loop` itself.

    Either one evaluates without TF32 and within the device's memory, keeps its workers within
    /dev/shm, and checks bf16 on a CPU.
    """
    options, fast_loop = parse_fast_options(runner.cfg.get('fast')), None
    if options and isinstance(loop_cfg, dict):
        fast_loop = _build_fast_loop(runner, loop, loop_cfg, options)
    loop, is_evaluation = fast_loop or loop, isinstance(loop, ValLoop | TestLoop)
    if is_evaluation:  # TF32 would move the scores away from those of `predict`
        loop.run = disable_tf32(get_device())(loop.run)
    if not fast_loop:
        fit_workers_to_shared_memory(loop.dataloader)
        if is_evaluation:
            method_name = 'val_step' if isinstance(loop, ValLoop) else 'test_step'
            loop.run = _split_oversized_batches(runner, method_name)(loop.run)
        else:
            runner.register_hook(Bf16GuardHook())
    return loop
