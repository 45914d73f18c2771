"""`train_model`, and the demo."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..attacks.ball import parse_eps
from ..checkpoints import Checkpoint, CheckpointSource
from ..engine.adversarial import BEST_FILE
from ..engine.frozen import is_frozen_fit
from ..engine.process_state import isolate_call, select_device
from ..engine.work_dir import MODEL_FILE, WorkDir
from ..errors import UsageError, check_counts
from ..files import is_own_output, resolve_path
from ..models.calibration import CHECKPOINT_KEY, serialize_calibration
from ..models.torch_model import METHODS
from ..report.audit_files import write_audit
from ..report.data_summary import print_data_summary
from ..robustness import Robustness, RobustnessReport
from ..training.assessment import Assessment, assess_run
from ..training.config_files import ConfigSource, PathLike, get_adversarial_config
from ..training.experiment import Experiment
from ..training.own_data import CONFIG_FILE, prepare_own_data

SUMMARY_FILE = 'summary.json'
DEMO_CONFIGS = {'Plain': 'plain_digits', 'ACAD': 'acad_digits', 'SPS': 'sps_digits'}


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_model`.

    Attributes:
        checkpoint: The model to use: the last checkpoint, or after adversarial training the most
            robust one. With `data` it is the copy `model.pth`. None if the config saves none.
        metrics: Those of the last validation, such as 'accuracy/top1'; empty without one.
        assessment: With `data`: the estimated accuracy of summary.json, and the audit's findings.
    """

    checkpoint: Path | None
    metrics: dict[str, float]
    work_dir: Path
    assessment: Assessment | None = None


@isolate_call
def train_model(
    config: ConfigSource | None = None,
    *,
    data: PathLike | None = None,
    work_dir: PathLike | None = None,
    method: str | None = None,
    backbone: str | None = None,
    size: int | None = None,
    epochs: int | None = None,
    fine_tune: bool = False,
    group_column: str | None = None,
    backbone_weights: PathLike | None = None,
    init_from: CheckpointSource | None = None,
    image_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    resume: bool | PathLike = False,
    adversarial: str | float | None = None,
    seed: int | None = None,
    amp: bool = False,
    validate: bool = True,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    fast: bool | None = None,
    launcher: str = 'none',
    device: str = 'auto',
) -> TrainingResult:
    """Train a classifier on your own images, or from a config.

    Args:
        config: A file, a shipped config's name, 'mmpretrain::PATH', or a `Config`.
        data: In place of a config: a directory of class directories, a label list or a CSV.
        work_dir: For logs and checkpoints; by default under `work_dirs/`.
        method: The head: 'acad', 'sps' or 'acad+sps', in place of the config's. With `data` the
            default is 'sps', and 'plain' is a linear head.
        backbone: With `data`: a timm name.
        size: With `data`: the side of the input, in pixels.
        epochs: The number of epochs; by default the config's, or chosen for the data.
        fine_tune: With `data`: train the backbone too, as ACAD, `adversarial` and `init_from` do.
        group_column: With a CSV as `data`: a column, such as 'site', whose images are held out
            together. By default one named 'group'.
        backbone_weights: A file with timm's or MMPretrain's keys, to start the backbone from.
        init_from: A checkpoint to continue on later data. Its classes keep their weights.
        image_dir: With a label file as `data`: where its paths start.
        data_root: With a config: the dataset's directory, in place of the config's.
        resume: True to continue from the latest checkpoint in `work_dir`, or a checkpoint.
        adversarial: Train against L-inf attacks of this radius, such as '2/255'.
        seed: For the weights and the batches; by default the config's.
        amp: Use mixed precision.
        validate: Whether to validate during training.
        auto_scale_lr: Scale the learning rate with the total batch size.
        cfg_options: Dotted settings to override, such as {'train_dataloader.batch_size': 8}.
        fast: Use the fast path, or MMPretrain's loops; by default as the config says.
        launcher: 'pytorch', 'slurm' or 'mpi' in each process of a distributed run.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = train_model(data='birds', work_dir='work_dirs/birds', epochs=5)
        >>> print(result.checkpoint, result.assessment.estimates['model'].balanced_accuracy)
    """
    recipe: dict[str, Any] = dict(method=method, backbone=backbone, size=size, epochs=epochs)
    data_options = dict(fine_tune=fine_tune or None, image_dir=image_dir, group_column=group_column)
    _check_arguments(config, data, data_root, recipe | data_options)
    if adversarial is not None:
        parse_eps(adversarial)  # before the data is read
    options = {**(cfg_options or {}), **({} if seed is None else {'randomness.seed': seed})}
    work_dir = work_dir or options.get('work_dir')
    if backbone_weights and init_from:
        raise UsageError('Give either `backbone_weights`, or `init_from`, which has a backbone.')
    initial = Checkpoint.open(init_from) if init_from else None
    recipe['fine_tune'] = fine_tune or (not resume and _is_backbone_trained(options))
    start: dict = dict(
        resume=bool(resume), initial=initial, has_weights=bool(initial or backbone_weights)
    )
    prepared = data and prepare_own_data(
        data,
        image_dir,
        work_dir,
        recipe,
        group_column=group_column,
        adversarial=adversarial,
        **start,
    )
    initial = prepared.initial if prepared else initial
    experiment = prepared.experiment if prepared else Experiment.read(config)
    if initial and is_frozen_fit(experiment.config):
        raise UsageError(
            f'{experiment.name} fits its head afresh on a frozen backbone. To continue a model '
            'with `init_from`, give `data` in place of the config.'
        )
    work_dir = experiment.config.work_dir if prepared else work_dir
    if method and not prepared:
        options = experiment.add_head(method, options)
    experiment.apply_options(options, fast, launcher)
    experiment.set_initial_weights(backbone_weights, initial)
    experiment.checkpoint = None if resume else initial
    experiment.set_work_dir(work_dir, f'_{method}' if method else '')
    experiment.keep_stages('train', 'val')
    experiment.locate_data(data_root, (directory := WorkDir(experiment.config.work_dir)).path)
    experiment.set_training_options(
        epochs=epochs, adversarial=adversarial, amp=amp, auto_scale_lr=auto_scale_lr, resume=resume
    )
    if not validate:
        experiment.override(val_dataloader=None, val_cfg=None, val_evaluator=None)
    is_own_data = 'made_with' in experiment.config
    source = resolve_path(experiment.name)
    is_edited = any([data_root, method, backbone_weights, init_from, adversarial, epochs, options])
    if prepared or (is_own_data and (is_edited or source.parent != directory.path)):
        experiment.saved_name = CONFIG_FILE
    elif is_edited and is_own_output(source):  # so that resuming from it keeps these options
        experiment.saved_name = source.name
    if prepared and os.environ.get('RANK', '0') == '0':  # the process group does not exist yet
        print_data_summary(prepared)

    with experiment.open_runner() as runner, directory.lock():
        runner.logger.info(f'The full log is {runner.logger.log_file}')
        runner.train()
        checkpoint = directory.find_latest_checkpoint()
        settings, best = get_adversarial_config(runner.cfg), directory.path / BEST_FILE
        if settings and settings.get('held_out') != 0 and best.is_file():
            checkpoint = best
        assessment = None
        if is_own_data and checkpoint and runner.rank == 0:
            assessment = _save_results(runner, Checkpoint(checkpoint))
        metrics = {
            key.removeprefix('val/'): float(history.current())
            for key, history in runner.message_hub.log_scalars.items()
            if key.startswith('val/') and not key.endswith('time')
        }
    checkpoint = directory.path / MODEL_FILE if is_own_data and checkpoint else checkpoint
    return TrainingResult(checkpoint, metrics, directory.path, assessment)


def _is_backbone_trained(options: Mapping[str, Any]) -> bool:
    """Return whether dotted settings rule out a frozen, pretrained backbone."""
    return (
        options.get('model.backbone.frozen_share', 1) != 1
        or not options.get('model.backbone.pretrained', True)
        or bool(options.get('load_from'))
    )


def _save_results(runner: Any, checkpoint: Checkpoint) -> Assessment | None:
    """Write model.pth with its calibration, summary.json and the audit."""
    assessment, directory = assess_run(runner, checkpoint), runner.directory
    content = torch.load(checkpoint.name, 'cpu')  # as saved, without the loader's conversions
    if assessment and assessment.calibration:
        content[CHECKPOINT_KEY] = serialize_calibration(assessment.calibration)
    torch.save(content, buffer := io.BytesIO())
    directory.save_file(MODEL_FILE, buffer.getvalue(), runner.timestamp)
    if assessment:
        summary = json.dumps(assessment.serialize(), indent=2) + '\n'
        directory.save_file(SUMMARY_FILE, summary.encode(), runner.timestamp)
        loader = runner.cfg.test_dataloader.dataset.pipeline[0]
        write_audit(assessment.findings, directory.path, loader)
    return assessment


def _check_arguments(config: Any, data: Any, data_root: Any, options: dict[str, Any]) -> None:
    if (config is None) == (not data) or (data and data_root):
        raise UsageError('Give either `data`, or a config (with `data_root`, if needed).')
    for name, value in options.items():
        if value is not None and not data and name not in ('epochs', 'method'):
            raise UsageError(f'`{name}` goes with `data`. To change a config, use `cfg_options`.')
    check_counts(size=options['size'], epochs=options['epochs'])
    if options['method'] not in (None, *METHODS):
        raise UsageError(
            f'`method` must be one of {", ".join(METHODS)}, got {options["method"]!r}.'
        )


def run_demo(
    output_directory: PathLike = 'work_dirs/demo', *, device: str = 'auto'
) -> Iterator[tuple[str, RobustnessReport]]:
    """Train and attack a plain, an ACAD and an SPS model on digits, and yield each one's report."""
    from ..report.robustness_files import write_report  # matplotlib is slow to import

    for method, name in DEMO_CONFIGS.items():
        experiment = Experiment.read(name)
        experiment.update(work_dir=str(Path(output_directory, name)), log_level='ERROR')
        with select_device(device), experiment.open_runner() as runner:
            runner.train()
            runner.test()
            metrics: list = runner.test_evaluator.metrics
            (report,) = (m.report for m in metrics if isinstance(m, Robustness) and m.report)
        write_report(report, runner.work_dir, config=name)
        yield method, report
