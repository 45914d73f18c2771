"""Converts a loaded model into a `CompiledModel`, and checks it against torch."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from copy import deepcopy
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn

from ..errors import UsageError, get_first_line
from ..files import write_atomically
from ..runtime import model_cache
from ..runtime.calibration import Calibration
from ..runtime.compiled_model import CompiledModel, Session, check_graph_compiles
from .loading import BUILD_LOCK, TrainedModel, is_library_type, load

TOLERANCE = 1e-3  # as a fraction of the largest output


class OutputModel(nn.Module):
    """An eval-mode copy of a model, whose logits are followed by the embedding if it is calibrated.

    It shares the tensors but not the modules, as some backbones keep their outputs on `self`.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = copy_with_shared_tensors(model)
        del self.model.config  # which `FrozenModel` would copy, with every class name
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.model.calibration is None:
            return self.model(images)
        return torch.cat(self.model.compute_logits_and_embeddings(images), 1)


class SingleImageModel(nn.Module):
    """Maps one image's uint8 pixels (H, W, C) to the output (1, n) of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels.float().permute(2, 0, 1)[None] / 255).contiguous())


def copy_with_shared_tensors[M: nn.Module](model: M) -> M:
    """Copy the modules of a model, but not its tensors, calibration or configs."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    values = chain(model.parameters(), model.buffers(), attributes)
    shared_types = Tensor, Calibration, Config, ConfigDict
    shared = {id(value): value for value in values if isinstance(value, shared_types)}
    return deepcopy(model, shared)


def create_random_pixels(model: TrainedModel, count: int) -> Tensor:
    """Return seeded inputs (count, H, W, C) of a `SingleImageModel`."""
    shape, generator = (count, *model.input_shape[1:], model.input_shape[0]), torch.Generator()
    return torch.randint(256, shape, generator=generator.manual_seed(0), dtype=torch.uint8)


def check_outputs(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference from torch's outputs, or raise if it exceeds the tolerance."""
    difference = float(np.abs(actual - expected).max())
    if not difference <= TOLERANCE * np.abs(expected).max():
        raise UsageError(f"Its outputs differ from torch's by {difference:.2g}.")
    return difference


@contextmanager
def suppress_exporter_logs() -> Iterator[None]:
    """Silence the exporter's reports on its own internals, and let one thread export at a time."""
    with BUILD_LOCK, warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter('ignore')
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)


def convert_model(model: TrainedModel) -> CompiledModel:
    """Convert a model on the CPU, or raise a `UsageError` if OpenVINO cannot reproduce it."""
    import openvino

    steps, module = model.preprocessing.get_steps(), SingleImageModel(OutputModel(model))
    example, probe = create_random_pixels(model, 2)
    with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
        # First, as a module may cache tensors in its first pass, which must not be a traced one.
        expected, path = module(probe)[0].numpy(), Path(directory, 'model.xml')
        try:
            with suppress_exporter_logs():
                program = torch.export.export(module, (example,))
                graph = openvino.convert_model(program, input=[tuple(example.shape)])
            openvino.save_model(graph, path, compress_to_fp16=False)
            check_graph_compiles(path)
            compiled = CompiledModel(
                path.read_text('utf-8'),
                np.fromfile(path.with_suffix('.bin'), np.uint8),
                steps,
                model.loader,
                list(model.classes),
                model.calibration,
            )
            actual = Session(compiled, 'f32').run(probe.numpy())
        except Exception as error:  # torch.export and OpenVINO share no exception type
            raise UsageError(f'OpenVINO cannot run this model: {get_first_line(error)}') from error
    for part in np.split(np.arange(len(expected)), [len(model.classes)]):
        if len(part):  # the logits, then any embedding, which has another scale
            check_outputs(actual[part], expected[part])
    return compiled


def _get_failure_path(entry: Path) -> Path:
    return entry.with_stem(f'{entry.stem}_failed')


def has_failed_conversion(checkpoint: str | os.PathLike) -> bool:
    """Return whether `load_compiled` has found that OpenVINO cannot run this checkpoint."""
    entry = model_cache.find_entry(checkpoint)
    return bool(entry and _get_failure_path(entry).exists())


def load_compiled(checkpoint: str | os.PathLike) -> CompiledModel | TrainedModel:
    """Return a checkpoint's model from the cache, or convert and store it; or else only load it."""
    entry = model_cache.find_entry(checkpoint)
    with BUILD_LOCK:  # another thread may be converting the same checkpoint
        if entry and (cached := model_cache.read_entry(entry)):
            return cached
        model = load(checkpoint)
        is_tracked = all(is_library_type(type(module)) for module in model.modules())
        if not (entry and is_tracked) or _get_failure_path(entry).exists():
            return model  # a change to another package's modules would not invalidate the entry
        try:
            compiled = convert_model(model)
        except UsageError as error:
            if not isinstance(error.__cause__, OSError | MemoryError):  # which may be transient
                with suppress(OSError):  # so that the next call does not try again
                    write_atomically(_get_failure_path(entry), str(error).encode())
            return model
        if model_cache.find_entry(checkpoint) == entry:  # training may have replaced the file
            model_cache.write_entry(entry, compiled, torch.accelerator.is_available())
        return compiled
