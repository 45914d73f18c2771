"""`evaluate_model` and `attack_model`: a checkpoint's accuracy on clean and attacked images."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.device import get_device
from mmengine.dist import broadcast_object_list, is_main_process
from mmpretrain.models import ClsHead
from mmpretrain.registry import MODELS

from ..checkpoints import Checkpoint, CheckpointSource
from ..datasets.class_table import get_dataset_classes
from ..datasets.common import get_inner_datasets
from ..engine.process_state import isolate_call
from ..engine.provenance import list_labelled_datasets
from ..engine.work_dir import LOCK_FILE
from ..errors import UsageError
from ..evaluation.error_analysis import ErrorAnalysis, ErrorReport
from ..evaluation.nearest_images import NearestImageFinder
from ..files import STANDALONE, check_output_path, make_paths_relative, write_output
from ..inference import load
from ..models.calibration import read_calibration
from ..patches.amp import check_cpu_amp
from ..report.error_files import MAX_PAGE_IMAGES, write_error_report
from ..robustness import RobustnessReport
from ..robustness.config import RobustnessConfig
from ..training.config_files import (
    ConfigSource,
    PathLike,
    get_adversarial_config,
    get_metric_configs,
)
from ..training.experiment import Experiment


@dataclass(frozen=True)
class EvaluationResult:
    """The outcome of `evaluate_model`. Accuracies are in percent.

    Attributes:
        accuracy: Top-1 accuracy; None unless the model gives one class per image.
        balanced_accuracy: The mean of the classes' accuracies.
        num_images: The number of images that were tested.
        num_excluded: The number of images that were not, because the model has trained on them.
        metrics: The config's metrics, such as 'accuracy/top1'.
        errors: Each image's outcome, the confusions and the calibration.
        is_validation_model: Whether the images are the run's validation split, and so were scored
            by the head that was fitted without them.
    """

    accuracy: float | None
    balanced_accuracy: float | None
    num_images: int
    num_excluded: int
    metrics: dict[str, Any]
    errors: ErrorReport | None
    is_validation_model: bool = False


@dataclass(frozen=True)
class AttackResult:
    """The outcome of `attack_model`. The last two fields are those of `EvaluationResult`."""

    report: RobustnessReport
    output_directory: Path
    num_excluded: int
    is_validation_model: bool = False


def _count_excluded(runner: Any) -> int:
    return sum(
        item.excluded_count for item in list_labelled_datasets(runner.test_dataloader.dataset)
    )


def _write_errors(
    errors: ErrorReport, directory: Path, saved: Checkpoint, config: Any, is_trusted: bool
) -> None:
    """Write the error report, with the nearest training images if the checkpoint has its index."""
    datasets, nearest_images = get_inner_datasets(config.test_dataloader.dataset), None
    outcomes = [outcome for outcome in errors.misclassified[:MAX_PAGE_IMAGES] if outcome.path]
    if outcomes and saved.data_record and (calibration := read_calibration(saved.content)):
        # If the training data has moved, the test data may be its new location.
        sources = [*datasets, *get_inner_datasets(saved.config.train_dataloader.dataset)]
        finder = NearestImageFinder(calibration, saved.data_record, sources)
        model = load(saved, config if is_trusted else None).to(get_device())
        nearest_images = {outcome: finder.find_images(model, outcome) for outcome in outcomes}
    loader = next(iter(datasets[0].get('pipeline', ())), None)
    write_error_report(errors, directory, saved.name, nearest_images=nearest_images, loader=loader)


@isolate_call
def evaluate_model(
    checkpoint: CheckpointSource,
    *,
    data: PathLike | None = None,
    image_dir: PathLike | None = None,
    config: ConfigSource | None = None,
    output_path: PathLike | None = None,
    report_directory: PathLike | None = None,
    tta: bool = False,
    amp: bool = False,
    work_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    fast: bool | None = None,
    launcher: str = 'none',
    device: str = 'auto',
) -> EvaluationResult:
    """Measure a checkpoint's accuracy. Of your own data, no image that it trained on is counted.

    Args:
        checkpoint: A checkpoint of this plugin or of MMPretrain.
        data: The labelled images; by default those of the config.
        image_dir: Where a label file's paths start; by default beside it, or as in training.
        config: A config to use in place of the checkpoint's own.
        output_path: A .json file for the metrics and the image counts.
        report_directory: For per-class accuracy, confusions and calibration, and a page that shows
            the wrong images beside their nearest training images.
        tta: Average the scores of each image and its mirror image, or use the config's
            `tta_pipeline`. The config's attacks are left out.
        amp: Use mixed precision.
        work_dir: For the log, which is otherwise kept only if `config` is given.
        cfg_options: As for `train_model`; so are `fast` and `launcher`.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = evaluate_model('work_dirs/birds/model.pth', data='other_birds')
        >>> print(result.accuracy, result.num_images, result.num_excluded)
    """
    if output_path:
        check_output_path(Path(output_path), 'output_path', ('.json',))
    if report_directory:
        check_output_path(Path(report_directory), 'report_directory')
    options: dict = dict(work_dir=work_dir, cfg_options=cfg_options, fast=fast, launcher=launcher)
    experiment = Experiment.for_test(
        checkpoint, config, data_root=data, image_dir=image_dir, **options
    )
    saved = experiment.checkpoint
    if amp:
        fp16 = get_device() != 'cpu' or check_cpu_amp()
        experiment.update(test_cfg={**experiment.config.test_cfg, 'fp16': fp16})
    tta_config = experiment.enable_tta() if tta else None
    with experiment.open_runner() as runner:
        model = getattr(runner.model, 'module', runner.model)
        if tta_config:
            runner.model = MODELS.build({**tta_config, 'module': model})
        evaluator = runner.test_evaluator
        analysis = next((m for m in evaluator.metrics if isinstance(m, ErrorAnalysis)), None)
        is_hidden = analysis is None and not report_directory
        if analysis is None and (
            report_directory or isinstance(getattr(model, 'head', 0), ClsHead)
        ):
            evaluator.metrics.append(analysis := ErrorAnalysis())
            analysis.dataset_meta = evaluator.dataset_meta
        metrics = runner.test()
        counts: dict[str, Any] = dict(
            num_images=len(runner.test_dataloader.dataset),
            num_excluded=_count_excluded(runner),
            is_validation_model=saved.is_validation_model,
        )
    broadcast_object_list(reports := [analysis.report if analysis else None])
    errors = reports[0]
    metrics = {k: v for k, v in metrics.items() if not (is_hidden and k.startswith('errors/'))}
    if output_path and is_main_process():
        text = json.dumps(metrics | counts, indent=2, default=lambda tensor: tensor.tolist())
        write_output(Path(output_path), text.encode(), STANDALONE)
    if report_directory and errors and is_main_process():
        _write_errors(errors, Path(report_directory), saved, runner.cfg, config is not None)
    accuracy = 100 - 100 * len(errors.misclassified) / len(errors.outcomes) if errors else None
    balanced_accuracy = errors.mean_class_accuracy if errors else None
    return EvaluationResult(accuracy, balanced_accuracy, **counts, metrics=metrics, errors=errors)


def _add_default_threat_model(settings: dict, config: Mapping, training_config: Mapping) -> dict:
    """Default to the radius and norm of the config's metric, or else of its training."""
    metrics = get_metric_configs(config.get('test_evaluator'))
    metric: dict = next((m for m in metrics if m.get('type') == 'Robustness'), {})
    norm = metric.get('norm', 'Linf')
    if 'paper' in settings.get('protocol', ()) or settings.get('norm', norm) != norm:
        return settings
    eps = (metric or get_adversarial_config(training_config)).get('eps')
    return {'eps': eps, 'norm': norm} | settings


@isolate_call
def attack_model(
    checkpoint: CheckpointSource,
    *,
    data: PathLike | None = None,
    image_dir: PathLike | None = None,
    config: ConfigSource | None = None,
    output_directory: PathLike | None = None,
    transfer_from: CheckpointSource | None = None,
    transfer_config: ConfigSource | None = None,
    work_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    fast: bool | None = None,
    launcher: str = 'none',
    device: str = 'auto',
    **settings: Any,
) -> AttackResult:
    """Attack a checkpoint on its test data, check for gradient masking, and write a report.

    Args:
        checkpoint: As for `evaluate_model`; so are `data`, `config` and the runner's options.
        output_directory: For the report and the progress; by default in the work directory.
        transfer_from: Another checkpoint, from which attacks are transferred.
        transfer_config: A config for that checkpoint, in place of its own.
        **settings: `eps`, `norm`, `protocol` and the others of `evaluate_robustness`.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = attack_model('work_dirs/birds/model.pth', eps='2/255', max_images=100)
        >>> print(result.report.robust_accuracy, result.report.verdict)
    """
    from ..report.robustness_files import write_report  # matplotlib is slow to import

    if transfer_config and not transfer_from:
        raise UsageError('`transfer_config` needs `transfer_from`.')
    if output_directory:
        check_output_path(Path(output_directory), 'output_directory')
    settings = {name: value for name, value in settings.items() if value is not None}
    RobustnessConfig(**settings)  # so that an invalid setting shows before the model is loaded
    options: dict = dict(work_dir=work_dir, cfg_options=cfg_options, fast=fast, launcher=launcher)
    experiment = Experiment.for_test(
        checkpoint, config, data_root=data, image_dir=image_dir, **options
    )
    saved = experiment.checkpoint
    is_in_run = (saved.directory / LOCK_FILE).exists()
    run = saved.directory if is_in_run else Path('work_dirs', saved.directory.name)
    root = Path(output_directory or Path(experiment.config.get('work_dir', run), 'robustness'))
    training_config = saved.config if config is None else experiment.config
    settings = _add_default_threat_model(settings, experiment.config, training_config)
    experiment.update(
        test_evaluator=[dict(type='Robustness', resume_dir=str(root / 'progress'), **settings)],
        log_level=(cfg_options or {}).get('log_level', 'WARNING'),
    )
    source = transfer_from and Checkpoint.open(transfer_from)
    with experiment.open_runner() as runner:
        (metric,) = runner.test_evaluator.metrics
        classes = get_dataset_classes(runner.test_dataloader.dataset)
        if source:
            source.check_classes({'the test data': classes})
            source_config = None if 'cfg' in source.meta else runner.cfg
            source_config = (
                Experiment.read(transfer_config).config if transfer_config else source_config
            )
            metric.transfer_from = load(source, source_config).to(get_device())
        runner.test()
    directory = root if output_directory else root / metric.report.settings['fingerprint']
    if is_main_process():
        inputs = dict(config=config and experiment.name, checkpoint=saved.name, data_root=data)
        inputs |= dict(transfer_from=source and source.name, transfer_config=transfer_config)
        paths = {k: v and make_paths_relative([str(v)])[str(v)] for k, v in inputs.items()}
        write_report(
            metric.report,
            directory,
            classes,
            cfg_options=dict(cfg_options or {}),
            is_validation_model=saved.is_validation_model,
            **paths,
        )
    return AttackResult(
        metric.report, directory, _count_excluded(runner), saved.is_validation_model
    )
