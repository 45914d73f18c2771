"""MMEngine's training, validation and test loops, on `BatchLoader` and the fast steps."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop, set_random_seed
from mmpretrain.structures import DataSample
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from ...datasets.fast import Batch, BatchLoader
from ...errors import ConfigError
from ..extension_points import SelfLoggingLoop, wrap_gradient_clipping
from . import tensor_formats
from .cpu_kernels import replace_convolutions, retain_activations
from .fused_optimizer import fuse_optimizer, match_state_strides
from .step import DeferredLog, PredictStep, TrainStep


@dataclass(frozen=True)
class FastOptions:
    """The settings of a config's `fast = dict(...)`.

    Args:
        bf16: Train under bf16 autocast. By default, where the hardware has bf16 units.
        channels_last: Store weights and images with the channel as the last axis.
        cache_gb: The size limit of the directory of decoded images. 0 disables the cache.
        cuda_graph: Replay the step as a CUDA graph where that gives the eager result. 'force'
            also captures your own code, which must then read no Python state outside the model.
    """

    bf16: bool | None = None
    channels_last: bool = True
    cache_gb: float = 20
    cuda_graph: bool | Literal['force'] = False

    def __post_init__(self) -> None:
        for name, extra in (('bf16', [None]), ('channels_last', []), ('cuda_graph', ['force'])):
            if (value := getattr(self, name)) not in (choices := [True, False, *extra]):
                raise ConfigError(f'fast.{name} must be one of {choices}, got {value!r}.')
        if not isinstance(self.cache_gb, int | float) or self.cache_gb < 0:
            raise ConfigError(f'fast.cache_gb must be a number of GB, got {self.cache_gb!r}.')


class _FastLoop:
    """The setup that all fast loops share. `example` is one image of the loop's dataset."""

    stage: str
    runner: Any
    dataloader: Any

    def __init__(self, runner: Any, options: FastOptions, example: Any, **kwargs: Any) -> None:
        super().__init__(runner, **kwargs)  # type: ignore[call-arg]
        self._options, self._example = options, example
        device = runner.classifier.data_preprocessor.device
        self.dataloader = BatchLoader(self.dataloader, device, options.cache_gb, self.stage)

    def _use_fastest_memory_format(self) -> Any:
        return tensor_formats.use_fastest_memory_format(
            self.runner.classifier,
            self._example,
            channels_last=self._options.channels_last,
            is_training=self.stage == 'train',
        )

    @contextmanager
    def _show_progress(self, **options: Any) -> Iterator[None]:
        """Show a progress bar on a terminal, with log lines printed above it."""
        options |= dict(leave=False, unit='step', smoothing=0, dynamic_ncols=True)
        self._bar = tqdm(disable=None if is_main_process() else True, **options)
        with self._bar, ExitStack() as stack:
            for handler in () if self._bar.disable else self.runner.logger.handlers:
                is_console = type(handler) is logging.StreamHandler
                if is_console and not isinstance(stream := handler.stream, DummyTqdmFile):
                    stack.callback(handler.setStream, handler.setStream(DummyTqdmFile(stream)))
            yield


class FastTrainLoop(_FastLoop, SelfLoggingLoop, EpochBasedTrainLoop):
    """Runs MMEngine's loop, hooks and sampler on cached images, with `TrainStep`.

    Each epoch is seeded from the run's seed and its index, so that resuming reproduces a run.
    """

    stage = 'train'
    _iter: int
    _update_heap: Callable[[], None] | None = None

    def __init__(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, *args, **kwargs)
        runner.register_hook(tensor_formats.ContiguousCheckpointHook())

    def run(self) -> torch.nn.Module:
        runner, optimizer = self.runner, self.runner.optim_wrapper.optimizer
        self._restore_sampler_seed()
        # Validation data too, so that an unreadable image fails now and not after the first epochs.
        for loop in (self, runner.val_loop):
            if isinstance(loop, _FastLoop):
                loop.dataloader.prepare_data()
        bf16 = tensor_formats.select_bf16(runner, self._options.bf16, self._example)
        with ExitStack() as stack:
            enter = stack.enter_context
            stack.callback(match_state_strides, optimizer)
            if runner.classifier.data_preprocessor.device.type == 'cpu':
                enter(replace_convolutions(runner.classifier))
                self._update_heap = enter(retain_activations())
            memory_format = enter(self._use_fastest_memory_format())
            enter(fuse_optimizer(optimizer))
            self.step = TrainStep(runner, memory_format, bf16, self._options.cuda_graph)
            self._log = DeferredLog(runner)
            if self.step.graph:
                stack.callback(self.step.graph.release_graph)
            enter(wrap_gradient_clipping(runner.optim_wrapper, self.step.clip_gradients))
            enter(self._show_progress(total=self.max_iters, initial=self.iter))
            return super().run()

    def _restore_sampler_seed(self) -> None:
        """Reuse the checkpoint's sampler seed: an unseeded config draws a new one on resuming."""
        sampler: Any = getattr(self.dataloader.batch_sampler, 'sampler', None)
        if hasattr(sampler, 'seed'):
            sampler.seed = self.runner.message_hub.get_info('sampler_seed', sampler.seed)
            self.runner.message_hub.update_info('sampler_seed', sampler.seed)

    def run_epoch(self) -> None:
        seeds = np.random.SeedSequence([self.runner.seed, self.epoch])
        set_random_seed(int(seeds.generate_state(1)[0]))
        self._bar.set_description_str(f'Epoch {self.epoch + 1}/{self.max_epochs}')
        super().run_epoch()

    def run_iter(self, idx: int, data_batch: Batch) -> None:
        hook_arguments = {'batch_idx': idx, 'data_batch': data_batch}
        self.runner.call_hook('before_train_iter', **hook_arguments)
        outputs = self.step(data_batch)
        if self._update_heap:
            self._update_heap()
        self._log.add_outputs(idx + 1, outputs)
        self.runner.call_hook('after_train_iter', **hook_arguments, outputs=outputs)
        self._iter += 1
        self._bar.update()


class _LazyDataSamples(Sequence):
    """Converts a prediction to a `DataSample` when a hook reads it."""

    def __init__(self, predictions: list[dict]) -> None:
        self._predictions = predictions

    def __len__(self) -> int:
        return len(self._predictions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyDataSamples(self._predictions[index])
        fields = self._predictions[index].copy()
        meta_keys = fields.keys() & {'sample_idx', 'img_path', 'num_classes'}
        return DataSample(metainfo={key: fields.pop(key) for key in meta_keys}, **fields)


class _FastEvaluationLoop(_FastLoop):
    evaluator: Any
    fp16: bool

    def run(self) -> dict:
        self.dataloader.prepare_data()
        with (
            self._use_fastest_memory_format() as memory_format,
            self._show_progress(desc=self.stage.title(), total=len(self.dataloader)),
        ):
            self._step = PredictStep(self.runner, memory_format, self.fp16)
            return super().run()  # type: ignore[misc]

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Batch) -> None:
        hook_arguments = {'batch_idx': idx, 'data_batch': data_batch}
        self.runner.call_hook(f'before_{self.stage}_iter', **hook_arguments)
        predictions = self._step(data_batch)
        self.evaluator.process(data_samples=predictions, data_batch=data_batch)
        outputs = _LazyDataSamples(predictions)
        self.runner.call_hook(f'after_{self.stage}_iter', **hook_arguments, outputs=outputs)
        self._bar.update()


class FastValLoop(_FastEvaluationLoop, ValLoop):
    stage = 'val'


class FastTestLoop(_FastEvaluationLoop, TestLoop):
    stage = 'test'
