"""Runs a converted model in OpenVINO, on the CPU."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..images.decoding import decode_image
from . import telemetry  # noqa: F401  (before OpenVINO)
from .calibration import Calibration
from .pipeline import Step, apply_steps, get_antialiased_side
from .prediction import (
    LARGE_JOB_SIZE,
    ImageSource,
    NamedImage,
    NamedOutput,
    PredictionOptions,
    convert_for_decoder,
    map_in_order,
    preprocess_in_memory,
    try_preprocess,
)

SAMPLE_SIZE = 8  # images that run both ways, to measure the error of the approximation
RIVAL_COUNT = 4  # classes after the best one, whose margins give that error
SAFETY_FACTOR = 3  # a margin under this many times the largest error is a close call
OVERSAMPLING = 2  # a reduced JPEG keeps this many times the side that it is resized to
ISA_LIMITS = ('ONEDNN_MAX_CPU_ISA', 'DNNL_MAX_CPU_ISA')
OUT_OF_MEMORY_STATUS = -9  # SIGKILL, as from Linux's OOM killer
COMPILE_SCRIPT = """import json, sys, openvino
core = openvino.Core()
for properties in json.loads(sys.argv[2]):
    core.compile_model(sys.argv[1], 'CPU', properties)
"""

# A name with its pixels or an error message; or with None, for the file of that name.
type Item = tuple[str, np.ndarray | str | None]


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which also limits torch, or else the cores that the process has."""
    limit = os.environ.get('OMP_NUM_THREADS', '')
    return int(limit) if limit.isdecimal() and int(limit) else cv2.getNumberOfCPUs()


@dataclass(eq=False)
class CompiledModel:
    """A `Backend` that needs neither torch nor the MM libraries.

    Attributes:
        graph: OpenVINO's XML, from one image's uint8 pixels (H, W, C) to a row of outputs.
        weights: The bytes of the constants in `graph`.
        steps: From a decoded image to those pixels.
    """

    graph: str
    weights: np.ndarray
    steps: list[Step]
    loader: dict[str, Any]
    classes: list[str]
    calibration: Calibration | None

    def preprocess(self, image: ImageSource, min_side: int | None = None) -> np.ndarray:
        """Return an image as the graph's input. `min_side` allows decoding at a reduced scale."""
        decoded = decode_image(convert_for_decoder(image), self.loader, min_side=min_side)
        return apply_steps(self.steps, decoded)

    def compute_outputs(
        self, images: Iterator[NamedImage], image_count: int | None, options: PredictionOptions
    ) -> Iterator[NamedOutput]:
        items = preprocess_in_memory(self.preprocess, images)
        if not (first := list(islice(items, LARGE_JOB_SIZE))):
            return
        # An image for each core beats splitting each layer over the cores, and decoding overlaps.
        worker_count = min(get_thread_count(), len(first))
        job = _Job(self, worker_count)
        with ThreadPoolExecutor(worker_count, 'predict') as pool:
            if len(first) == LARGE_JOB_SIZE and not options.exact and len(self.classes) > 1:
                job.enable_approximation(first[:: LARGE_JOB_SIZE // SAMPLE_SIZE], pool)
            yield from map_in_order(pool, job.classify, chain(first, items), 4 * worker_count)


@cache
def _get_core() -> Any:
    """Return the process's only `Core`, which is never destroyed.

    Each one replaces the signal stack, and unmaps its own at the end. Destroying two in the order
    of their creation leaves an unmapped stack, on which the next signal is a segmentation fault.
    """
    import openvino

    # OpenVINO's copy of oneDNN reads these once, when the CPU plugin first queries it.
    # OpenVINO's own kernels ignore them, and the mix of instruction sets crashes.
    limits = {name: os.environ.pop(name) for name in ISA_LIMITS if name in os.environ}
    try:
        core = openvino.Core()
        core.get_property('CPU', 'OPTIMIZATION_CAPABILITIES')
    finally:
        os.environ.update(limits)
    return core


def has_bf16() -> bool:
    """Return whether the CPU computes in bf16, and the environment does not restrict it."""
    capabilities = _get_core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES')
    return 'BF16' in capabilities and not any(map(os.environ.get, ISA_LIMITS))


def _get_properties(number_type: str, worker_count: int) -> dict[str, Any]:
    return {
        'INFERENCE_PRECISION_HINT': number_type,
        'NUM_STREAMS': worker_count,
        'INFERENCE_NUM_THREADS': get_thread_count(),
        'ENABLE_HYPER_THREADING': True,
        'ENABLE_CPU_PINNING': False,  # or two jobs would share the same cores
    }


def check_graph_compiles(path: Path) -> None:
    """Compile a saved graph in another process, or raise. Some graphs crash OpenVINO's compiler."""
    environment = {name: value for name, value in os.environ.items() if name not in ISA_LIMITS}
    number_types = ['f32', 'bf16'] if has_bf16() else ['f32']
    # The compiler's passes depend on the threads of a stream: all of them, or one.
    counts = {1, get_thread_count()}
    settings = [_get_properties(name, count) for name in number_types for count in counts]
    command = [sys.executable, '-P', '-c', COMPILE_SCRIPT, str(path), json.dumps(settings)]
    if status := subprocess.run(command, env=environment, capture_output=True).returncode:
        error_type = MemoryError if status == OUT_OF_MEMORY_STATUS else RuntimeError
        raise error_type(f'its compiler ended with status {status}.')


class Session:
    """A model's graph, compiled for one number type. `worker_count` threads may run it at once."""

    def __init__(self, model: CompiledModel, number_type: str, worker_count: int = 1) -> None:
        import openvino

        core = _get_core()
        graph = core.read_model(model.graph, openvino.Tensor(model.weights, shared_memory=True))
        self._compiled = core.compile_model(
            graph, 'CPU', _get_properties(number_type, worker_count)
        )
        self._local = threading.local()

    def run(self, pixels: np.ndarray) -> np.ndarray:
        if not hasattr(self._local, 'request'):
            self._local.request = self._compiled.create_infer_request()
        self._local.request.start_async([pixels])
        self._local.request.wait()
        return self._local.request.get_output_tensor().data[0].copy()


class _Job:
    """Classifies single images from several threads: exactly, or with only close calls exact."""

    def __init__(self, model: CompiledModel, worker_count: int) -> None:
        self._model, self._worker_count = model, worker_count
        self._exact = self._fast = Session(model, 'f32', worker_count)
        self._min_side: int | None = None
        self._min_margin: float | None = None

    def _read_pixels(self, item: Item, min_side: int | None) -> np.ndarray | str:
        name, pixels = item
        preprocess = partial(self._model.preprocess, min_side=min_side)
        return try_preprocess(preprocess, name, name) if pixels is None else pixels

    def enable_approximation(self, sample: list[Item], pool: ThreadPoolExecutor) -> None:
        """Use bf16 and reduced decoding where they apply, with their error measured on `sample`."""
        min_side = None
        if side := get_antialiased_side(self._model.steps):
            min_side = OVERSAMPLING * side
            min_side = min(min_side, self._model.loader.get('min_side') or min_side)
        full, reduced = (
            list(pool.map(partial(self._read_pixels, min_side=limit), sample))
            for limit in (None, min_side)
        )
        pairs = [pair for pair in zip(full, reduced) if not any(isinstance(x, str) for x in pair)]
        if len(pairs) < SAMPLE_SIZE / 2:
            return
        # The error of reduced decoding is known only if the sample has enough large images.
        is_reduced = sum(not np.array_equal(*pair) for pair in pairs) >= SAMPLE_SIZE / 2
        if has_bf16():
            self._fast = Session(self._model, 'bf16', self._worker_count)
        elif not is_reduced:
            return

        def measure_error(pair: Any) -> float:
            expected = self._exact.run(pair[0])[: len(self._model.classes)]
            top = np.argsort(-expected)[: 1 + RIVAL_COUNT]
            errors = self._fast.run(pair[is_reduced])[top] - expected[top]
            return np.abs(errors - errors[0]).max()

        self._min_side = min_side if is_reduced else None
        self._min_margin = SAFETY_FACTOR * np.max(list(pool.map(measure_error, pairs)))

    def classify(self, item: Item) -> NamedOutput:
        pixels = self._read_pixels(item, self._min_side)
        if self._min_margin is not None and not isinstance(pixels, str):
            output = self._fast.run(pixels)
            second, best = np.partition(output[: len(self._model.classes)], -2)[-2:]
            if best - second > self._min_margin and np.isfinite(output).all():
                return item[0], output
        if self._min_side:
            pixels = self._read_pixels(item, None)
        return item[0], pixels if isinstance(pixels, str) else self._exact.run(pixels)
