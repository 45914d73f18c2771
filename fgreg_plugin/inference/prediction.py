"""`predict`: classifies any number of images in bounded memory, in the fastest runtime."""

import math
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property
from itertools import batched, chain, groupby, islice

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint, CheckpointSource
from ..engine.process_state import resolve_device
from ..errors import UsageError
from ..optimization.frozen_model import FrozenModel, get_model_device
from ..optimization.isolation import disable_tf32
from ..optimization.out_of_memory import BatchSplitter
from ..runtime.calibration import DEFAULT_PRECISION
from ..runtime.prediction import (
    LARGE_JOB_SIZE,
    Backend,
    ImageSource,
    NamedImage,
    NamedOutput,
    Prediction,
    PredictionOptions,
    count_images,
    generate_predictions,
    iterate_images,
    map_in_order,
    preprocess_in_memory,
    try_preprocess,
)
from .conversion import (
    OutputModel,
    convert_model,
    copy_with_shared_tensors,
    has_failed_conversion,
    load_compiled,
)
from .loading import TrainedModel, load

IMAGES_PER_CORE_TO_CONVERT = 128  # for fewer, OpenVINO saves less than the conversion takes
MIN_IMAGES_TO_COMPILE = 16  # for fewer, torch is done before a cached graph has compiled
CPU_PASS_PIXELS = 8 * 224**2  # larger maps are paged in afresh for each pass
MAX_WORKERS = 8  # more would wait for the GIL
MIN_RELATIVE_MARGIN = 1e-3  # of the largest logit; the reference model decides a smaller one
THREAD_SAFE_DEVICES = ('cpu', 'cuda')  # MPS aborts if two threads use it at once (pytorch#197805)


def _optimize_model(model: TrainedModel) -> nn.Module:
    example = torch.rand(1, *model.input_shape, generator=torch.Generator().manual_seed(0))
    return FrozenModel(OutputModel(model), example, len(example)).optimized


class _Worker(threading.local):
    """Decodes and classifies whole batches. Each thread copies the modules that it runs."""

    def __init__(self, model: TrainedModel, optimized: nn.Module | None) -> None:
        self._model, self._shared_optimized, self._splitter = model, optimized, BatchSplitter()
        self._device = get_model_device(model, torch.device('cpu'))

    @cached_property
    def _reference(self) -> nn.Module:
        return OutputModel(self._model)

    @cached_property
    def _optimized(self) -> nn.Module | None:
        return self._shared_optimized and copy_with_shared_tensors(self._shared_optimized)

    def _run_model(self, pixels: list[Tensor]) -> Tensor:
        images = self._model.convert_pipeline_output(torch.stack(pixels).to(self._device))
        step = max(CPU_PASS_PIXELS // images[0, 0].numel(), 1) if images.is_cpu else len(images)
        outputs = torch.cat([*map(self._optimized or self._reference, images.split(step))])
        if self._optimized:
            logits = outputs[:, : len(self._model.classes)]
            first, second = logits.topk(2).values.T
            is_close = ~(first - second > MIN_RELATIVE_MARGIN * logits.abs().amax(1))
            if is_close.any():
                outputs[is_close] = self._reference(images[is_close])
        return outputs.float().cpu()

    def _compute_outputs(self, pixels: list[Tensor]) -> Tensor:
        chunks = self._splitter.map_chunks(lambda rows: self._run_model(pixels[rows]), len(pixels))
        return torch.cat(chunks)

    @torch.no_grad()
    def classify(self, images: Iterable[tuple[str, Tensor | str | None]]) -> list[NamedOutput]:
        """Classify named images, each preprocessed already, or None for the file of that name."""
        outputs: list[NamedOutput] = []
        files = [
            (name, try_preprocess(self._model.preprocessing, name, name) if item is None else item)
            for name, item in images
        ]
        for shape, group in groupby(files, lambda file: getattr(file[1], 'shape', None)):
            names, contents = map(list, zip(*group))
            outputs += zip(names, self._compute_outputs(contents).numpy() if shape else contents)
        return outputs


class TorchBackend:
    """A `Backend` for a loaded model on any device. It converts one on the CPU for a long job."""

    def __init__(self, model: TrainedModel, *, can_convert: bool = True) -> None:
        self._model, self._device = model, get_model_device(model, torch.device('cpu'))
        self._can_convert = can_convert and self._device.type == 'cpu'
        self.classes, self.calibration, self.loader = model.classes, model.calibration, model.loader

    def compute_outputs(
        self, images: Iterator[NamedImage], image_count: int | None, options: PredictionOptions
    ) -> Iterator[NamedOutput]:
        min_count = IMAGES_PER_CORE_TO_CONVERT * torch.get_num_threads()
        if self._can_convert and (image_count is None or image_count >= min_count):
            if image_count is None:  # a stream has to prove its length
                yield from self._run_torch(islice(images, min_count), options.batch_size)
            if (first := next(images, None)) is None:
                return
            images, compiled = chain([first], images), None
            with suppress(UsageError):
                compiled = convert_model(self._model)
            if compiled:
                yield from compiled.compute_outputs(images, None, options)
                return
        yield from self._run_torch(images, options.batch_size)

    def _run_torch(self, images: Iterator[NamedImage], batch_size: int) -> Iterator[NamedOutput]:
        remaining = preprocess_in_memory(self._model.preprocessing, images)
        first = list(islice(remaining, LARGE_JOB_SIZE))
        is_large_job = len(first) == LARGE_JOB_SIZE and len(self.classes) > 1

        # A batch for each core beats splitting each layer over the cores, and decoding overlaps.
        core_count = torch.get_num_threads()
        batch_count = MAX_WORKERS if is_large_job else max(math.ceil(len(first) / batch_size), 1)
        max_workers = MAX_WORKERS if self._device.type in THREAD_SAFE_DEVICES else 1
        count = min(core_count, batch_count, max_workers)
        pool = ThreadPoolExecutor(count, 'predict', torch.set_num_threads, (core_count // count,))
        try:
            with disable_tf32(self._device), pool:
                optimized = _optimize_model(self._model) if is_large_job else None
                worker = _Worker(self._model, optimized)
                batches = batched(chain(first, remaining), batch_size)
                with closing(map_in_order(pool, worker.classify, batches, 2 * count)) as results:
                    yield from chain.from_iterable(results)
        finally:
            torch.set_num_threads(core_count)  # the workers' value became new threads' default


def open_backend(
    model: TrainedModel | CheckpointSource, device: str | None = None, *, is_small_job: bool = False
) -> Backend:
    """Return the fastest backend for a model or a checkpoint, as `predict` takes them."""
    if isinstance(model, TrainedModel):
        return TorchBackend(model.to(resolve_device(device)) if device else model)
    resolved = resolve_device(device or 'auto')
    if resolved.type != 'cpu' or isinstance(model, Checkpoint) or is_small_job:
        return TorchBackend(load(model).to(resolved))
    loaded = load_compiled(model)
    if isinstance(loaded, TrainedModel):
        return TorchBackend(loaded, can_convert=not has_failed_conversion(model))
    return loaded


def predict(
    model: TrainedModel | CheckpointSource,
    paths: ImageSource | Iterable[ImageSource],
    *,
    top_k: int = 3,
    batch_size: int = 16,
    device: str | None = None,
    precision: float = DEFAULT_PRECISION,
    exact: bool = False,
) -> Iterator[Prediction]:
    """Yield a prediction for each image, in order.

    For many images on a CPU, a checkpoint's path is the fastest `model`: it is converted for
    OpenVINO once, and cached. A loaded model is converted on each call that is long enough.

    Args:
        model: A model from `load`, or a checkpoint.
        paths: One image or many: paths, encoded bytes, Pillow images, or uint8 RGB arrays
            (H, W, 3). One that cannot be read gets an `error`, and the others continue.
        top_k: The maximum number of classes for each image.
        batch_size: The maximum number of images in one pass.
        device: Moves the model to 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'. By default a loaded
            model stays where it is, and a checkpoint gets 'auto'.
        precision: The fraction of the answers with the status 'confident' that must be right.
        exact: Whether to compute every score in fp32 from the full decode. Otherwise, from 64
            images on, a CPU may use bf16 and reduced JPEGs for all but the close calls.

    Example:
        >>> for path, labels, scores, error in predict('model.pth', ['bird.jpg']):
        ...     print(path, labels[0], scores[0])
    """
    options, images = PredictionOptions(top_k, batch_size, precision, exact), iterate_images(paths)
    is_small_job = (count := count_images(images)) is not None and count < MIN_IMAGES_TO_COMPILE
    backend = open_backend(model, device, is_small_job=is_small_job)
    return generate_predictions(backend, images, options)
