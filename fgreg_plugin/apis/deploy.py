"""`predict_files` and `export_model`: a checkpoint in use."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TextIO

from ..checkpoints import Checkpoint, CheckpointSource
from ..engine.process_state import isolate_call
from ..errors import UsageError
from ..file_prediction import PredictionSummary, classify_files
from ..files import STANDALONE, check_output_path, write_output
from ..inference import TrainedModel, load
from ..inference.export import serialize_onnx, serialize_safetensors
from ..inference.prediction import open_backend
from ..runtime.calibration import DEFAULT_PRECISION
from ..runtime.prediction import Backend, PredictionOptions
from ..training.config_files import ConfigSource, PathLike
from ..training.experiment import Experiment

EXPORT_SUFFIXES = ('.safetensors', '.onnx')


class ExportedFile(NamedTuple):
    path: Path
    description: str


def load_model(checkpoint: CheckpointSource, config: ConfigSource | None) -> TrainedModel:
    """Call `load`, with a config that may also be a shipped name."""
    return load(checkpoint, None if config is None else Experiment.read(config).config)


@isolate_call
def predict_files(
    checkpoint: CheckpointSource,
    images: PathLike | Iterable[PathLike],
    output_path: PathLike | TextIO,
    *,
    config: ConfigSource | None = None,
    top_k: int = 3,
    batch_size: int = 16,
    device: str = 'auto',
    precision: float = DEFAULT_PRECISION,
    exact: bool = False,
    report_path: PathLike | None = None,
) -> PredictionSummary:
    """Classify files and directories, and write a table to a .csv file or a text stream.

    `report_path` names an .html file for a page of the images by class and status. The other
    options are those of `predict`.

    Example:
        >>> image_count, errors = predict_files('model.pth', 'new_photos', 'predictions.csv')
    """

    def open_checkpoint() -> Backend:
        model = checkpoint if config is None else load_model(checkpoint, config)
        return open_backend(model, device)

    options = PredictionOptions(top_k, batch_size, precision, exact)
    return classify_files(open_checkpoint, images, output_path, report_path, options)


@isolate_call
def export_model(
    checkpoint: CheckpointSource,
    output_path: PathLike | None = None,
    *,
    config: ConfigSource | None = None,
    include_preprocessing: bool = False,
) -> list[ExportedFile]:
    """Write a checkpoint as ONNX, checked against torch, or its weights alone as safetensors.

    Args:
        checkpoint: A checkpoint of this plugin or of MMPretrain.
        output_path: A .onnx or .safetensors file, or a directory for both; by default `export/`
            beside the checkpoint.
        config: A config to use in place of the checkpoint's own.
        include_preprocessing: Whether the ONNX graph maps one `image`, uint8 RGB (H, W, 3) of any
            size, to `scores`. Otherwise it maps a batch of resized `images` to `logits`.

    Example:
        >>> (file,) = export_model('work_dirs/birds/model.pth', 'birds.safetensors')
    """
    saved = Checkpoint.open(checkpoint)
    target = Path(output_path or saved.directory / 'export')
    paths = [target / (Path(saved.name).stem + suffix) for suffix in EXPORT_SUFFIXES]
    if not target.is_dir() and (target.exists() or target.suffix[1:].isalpha()):
        check_output_path(target, 'output_path', EXPORT_SUFFIXES)
        paths = [target]
    if include_preprocessing and paths[-1].suffix.lower() != '.onnx':
        raise UsageError(f'`include_preprocessing` needs an .onnx file, got {target}.')
    model = load_model(saved, config)
    files: list[ExportedFile] = []
    for path in paths:
        if path.suffix.lower() == '.onnx':
            try:
                content, difference = serialize_onnx(model, include_preprocessing)
            except UsageError as error:
                raise UsageError(
                    f'{error} Only {paths[0]} was written.' if files else error
                ) from error
            shape = ', '.join(map(str, model.input_shape))
            interface = f'takes (N, {shape}) in [0, 1]; logits'
            if include_preprocessing:
                interface = 'takes uint8 RGB (H, W, 3) of any size; scores'
            description = f'{interface} within {difference:.1g} of torch'
        else:
            content, description = serialize_safetensors(model), 'weights alone'
        write_output(path, content, STANDALONE)
        files.append(ExportedFile(path, description))
    return files
