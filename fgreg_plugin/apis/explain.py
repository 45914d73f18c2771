"""`explain_images` and `measure_explanations`: what a checkpoint's predictions depend on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..attacks.ball import Ball, parse_eps
from ..checkpoints import Checkpoint, CheckpointSource
from ..datasets.class_table import check_class_count, get_dataset_classes
from ..datasets.common import get_inner_datasets
from ..datasets.image_identity import DataRecord
from ..engine.process_state import isolate_call
from ..engine.provenance import list_labelled_datasets
from ..errors import OutputExistsError, UsageError, check_counts
from ..evaluation.explanations.explained_model import ExplainedFile, ExplainedModel, explain_files
from ..evaluation.explanations.measures import (
    SPLIT_OF_MEASURE,
    Estimate,
    compute_measures,
    read_boxes,
)
from ..file_prediction import find_images, to_list
from ..files import make_paths_relative
from ..report.gallery import write_gallery
from ..report.overlays import PART_COLORS
from ..training.config_files import ConfigSource, PathLike
from ..training.experiment import Experiment
from .deploy import load_model


@dataclass(frozen=True)
class GalleryResult:
    """The outcome of `explain_images`."""

    page_path: Path
    predictions: dict[str, str]  # each explained image's class, according to the first checkpoint
    errors: list[str]  # one for each image that could not be explained


@dataclass(frozen=True)
class MeasurementResult:
    """The outcome of `measure_explanations`."""

    page_path: Path
    names: list[str]  # of the checkpoints
    estimates: list[dict[str, Estimate]]  # for each checkpoint, with the keys of measures.json
    num_excluded: int  # test images that were not measured, because a model has trained on them


def _is_unused(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _resolve_output_directory(requested: PathLike | None) -> Path:
    """Return a directory without files, which would be mistaken for this call's."""
    if requested is None:
        names = (f'explanations_{number}'.removesuffix('_1') for number in count(1))
        return next(filter(_is_unused, map(Path, names)))
    if not _is_unused(Path(requested)):
        raise OutputExistsError(f'`output_directory` must be new or empty, but {requested} is not.')
    return Path(requested)


def _load_models(
    checkpoints: list[Checkpoint], config: Any, layer: str | None
) -> list[ExplainedModel]:
    names = make_paths_relative(saved.name for saved in checkpoints)
    return [
        ExplainedModel(names[saved.name], load_model(saved, None if index else config), layer)
        for index, saved in enumerate(checkpoints)
    ]


@isolate_call
def explain_images(
    checkpoint: CheckpointSource,
    images: PathLike | Iterable[PathLike],
    *,
    output_directory: PathLike | None = None,
    class_name: str | int | None = None,
    eps: str | float | None = None,
    beside: Sequence[CheckpointSource] = (),
    layer: str | None = None,
    top_k: int = 5,
    config: ConfigSource | None = None,
    device: str = 'auto',
) -> GalleryResult:
    """Write a gallery of Grad-CAM maps and SPS's parts. For tensors, use `explain.Explainer`.

    Args:
        checkpoint: A checkpoint of this plugin or of MMPretrain.
        images: Files, or directories to search at any depth.
        output_directory: New or empty; by default `explanations`, then `explanations_2` and so on.
        class_name: The name or index of the class to explain; by default the predicted one.
        eps: Also explain each image after FGSM of this L-inf radius, such as '2/255'.
        beside: Further checkpoints to compare.
        layer: A suffix of the name of Grad-CAM's layer, such as 'layer3'.
        top_k: The number of SPS's parts, up to 10.
        config: A config to use in place of the first checkpoint's own.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = explain_images('work_dirs/birds/model.pth', 'new_birds', eps='2/255')
        >>> print(result.page_path, result.predictions)
    """
    check_counts(top_k=top_k)
    if top_k > len(PART_COLORS):
        raise UsageError(f'`top_k` must be at most {len(PART_COLORS)}, got {top_k}.')
    directory, paths = _resolve_output_directory(output_directory), find_images(images)
    ball = None if eps is None else Ball(parse_eps(eps))
    models = _load_models([*map(Checkpoint.open, [checkpoint, *to_list(beside)])], config, layer)
    labels = {m: None if class_name is None else m.find_label(class_name) for m in models}
    result = GalleryResult(directory / 'index.html', {}, [])

    def explain_and_record() -> Iterator[ExplainedFile]:
        for file in explain_files(
            labels, tqdm(paths, 'Explaining', leave=False, disable=None), ball
        ):
            if file.error:
                result.errors.append(file.error)
            else:
                label = int(file.explanations[0].explanation.logits.argmax())
                result.predictions[file.path] = models[0].model.classes[label]
            yield file

    write_gallery(explain_and_record(), make_paths_relative(paths), directory, top_k)
    return result


@isolate_call
def measure_explanations(
    checkpoint: CheckpointSource,
    measures: str | Sequence[str],
    *,
    data_root: PathLike | None = None,
    output_directory: PathLike | None = None,
    max_images: int | None = None,
    seed: int = 0,
    beside: Sequence[CheckpointSource] = (),
    layer: str | None = None,
    top_k: int = 5,
    config: ConfigSource | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    device: str = 'auto',
) -> MeasurementResult:
    """Measure explanations of the true class over the first checkpoint's dataset.

    Args:
        checkpoint: As for `explain_images`; so are `output_directory`, `beside`, `layer`, `config`.
        measures: 'regions' (on the training images), 'deletion' or 'boxes' (on the test images,
            of which any that one of the checkpoints has trained on are excluded).
        data_root: The dataset's location, in place of the config's, which `cfg_options` override.
        max_images: Measure a sample of this size, drawn with `seed`.
        top_k: The number of cells for 'boxes'.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = measure_explanations('work_dirs/birds/model.pth', 'deletion', max_images=20)
        >>> print(result.estimates[0]['deletion/grad_cam/gain'].mean)
    """
    from ..report.explanation_measures import write_measures  # matplotlib is slow to import

    if not (measures := to_list(measures)) or set(measures) - SPLIT_OF_MEASURE.keys():
        raise UsageError(f'`measures` must be among {", ".join(SPLIT_OF_MEASURE)}, got {measures}.')
    check_counts(top_k=top_k, max_images=max_images)
    directory = _resolve_output_directory(output_directory)
    checkpoints = [*map(Checkpoint.open, [checkpoint, *to_list(beside)])]
    options: dict = dict(data_root=data_root, cfg_options=dict(cfg_options or {}))
    experiment = Experiment.for_test(checkpoints[0], config, **options)
    checkpoints = [*map(experiment.select_held_out_model, checkpoints)]
    models, datasets = _load_models(checkpoints, experiment.config, layer), {}
    if 'regions' in measures and not any(model.explainer.mid_branches for model in models):
        raise UsageError("`measures` 'regions' needs a checkpoint with SPS's mid-level branch.")
    if 'regions' in measures:
        training = Experiment.for_trained_images(checkpoints[0], config, **options)
        datasets['train'] = training.build_dataset('test', checkpoints[0].data_record)
    if set(measures) != {'regions'}:
        records = [saved.data_record for saved in checkpoints if saved.data_record]
        history = reduce(DataRecord.merge, records) if records else None
        datasets['test'] = experiment.build_dataset('test', history)
    for saved, model in zip(checkpoints, models):
        for split, dataset in datasets.items():
            saved.check_classes({f'the {split} data': (classes := get_dataset_classes(dataset))})
            check_class_count(getattr(model.model.classifier, 'head', None), classes)
    root = get_inner_datasets(experiment.config.test_dataloader.dataset)[0].get('data_root') or '.'
    boxes = read_boxes(Path(root).expanduser(), datasets['test']) if 'boxes' in measures else {}
    directory.mkdir(parents=True, exist_ok=True)  # fails before the work if it cannot be written
    sampling: dict = dict(top_k=top_k, max_images=max_images, seed=seed)
    estimates = compute_measures(models, datasets, measures, boxes=boxes, **sampling)
    options |= dict(config=config and experiment.name, layer=layer, **sampling)
    write_measures(names := [model.name for model in models], estimates, directory, options)
    excluded = sum(item.excluded_count for item in list_labelled_datasets(datasets.get('test')))
    return MeasurementResult(directory / 'index.html', names, estimates, excluded)
