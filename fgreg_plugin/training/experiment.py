"""`Experiment`: the only code that edits a config."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import RUNNERS, DefaultScope
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS

from ..checkpoints import Checkpoint, CheckpointSource, config_sanitizer
from ..checkpoints.config_sanitizer import WRITING_SPLITS
from ..datasets.common import get_inner_datasets
from ..datasets.dataset_index import read_dataset_index
from ..datasets.image_identity import DataRecord
from ..datasets.saved_split import SPLIT_FILE, SavedSplit, fetch_split
from ..engine import FGRegRunner
from ..engine.distributed import init_process_group, share_checkpoint
from ..engine.process_state import preserve_process_state
from ..engine.provenance import select_model_for_loader
from ..engine.work_dir import LOCK_FILE, WorkDir
from ..errors import (
    ConfigError,
    DataError,
    MissingFileError,
    UsageError,
    get_first_line,
    suggest_name,
)
from ..files import is_own_output, resolve_path
from ..models import add_head, set_backbone_weights
from .config_files import (
    ConfigSource,
    PathLike,
    extract_test_config,
    get_adversarial_config,
    get_metric_configs,
    read_config,
)
from .console_runner import TEMPORARY_PREFIX, ConsoleRunner, translate_build_errors

# What a runner reads. Any other key that the config lacks would be ignored silently.
RUNNER_SETTINGS = (
    *signature(Runner).parameters,
    *(
        'activation_checkpointing',
        'allow_partial_backbone',
        'compile',
        'efficient_conv_bn_eval',
        'fast',
    ),
    *('find_unused_parameters', 'model_wrapper_cfg', 'runner_type', 'sync_bn'),
)
STAGE_KEYS = {
    'train': ('train_dataloader', 'train_cfg', 'optim_wrapper', 'param_scheduler'),
    'val': ('val_dataloader', 'val_cfg', 'val_evaluator'),
}


def _convert_paths(value: Any) -> Any:
    """Return a copy with strings for `Path` objects, which a saved config cannot hold."""
    if isinstance(value, dict):
        return {key: _convert_paths(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _has_own_images(dataset: dict) -> bool:
    """Return whether a label file's paths exist beside it, and not only under `image_dir`."""
    try:
        read_dataset_index(dataset['data_root'])
    except DataError as error:  # any other is raised again when the dataset is built
        return not isinstance(error, MissingFileError)
    return True


def _check_launcher(launcher: str) -> None:
    if launcher == 'pytorch' and 'RANK' not in os.environ:
        raise UsageError('`launcher` pytorch is for processes that torchrun has started.')


class Experiment:
    """A config, with the options of one run applied to it.

    Args:
        config: The config, which this object then owns and edits.
        name: Names the config in messages, and the default work directory.

    Attributes:
        checkpoint: The one to test.
        splits: The splits that have been read or drawn so far, by their file.
        history: The images that the initial backbone weights were trained on.
        saved_name: A name under which to save the config, even over the file that it came from.
    """

    def __init__(self, config: Config, name: str = '') -> None:
        self.config, self.name = config, name or config.filename or 'config'
        self.checkpoint: Any = None
        self.splits: dict[str, SavedSplit] = {}
        self.saved_name: str | None = None
        self.history: DataRecord | None = None
        self._saved_settings: dict[str, Any] = {}
        self._has_image_dir_option = False
        # The split file of the run that saved this config, which no other run may write.
        work_dir = config.get('work_dir')
        self._source_split = work_dir and resolve_path(work_dir) / SPLIT_FILE

    @classmethod
    def read(cls, source: ConfigSource) -> 'Experiment':
        """Read a config. One that a run has saved keeps to its directory, if that was copied."""
        if isinstance(source, Config):
            return cls(deepcopy(source))
        experiment = cls(config := read_config(source), os.fspath(source))
        directory = WorkDir((file := Path(config.filename)).parent)
        if config.get('work_dir') and directory.owns_config(file, config.work_dir):
            config.work_dir = str(directory.path)
        return experiment

    @classmethod
    def for_test(
        cls,
        source: CheckpointSource,
        config: ConfigSource | None = None,
        *,
        data_root: PathLike | None = None,
        image_dir: PathLike | None = None,
        work_dir: PathLike | None = None,
        **options: Any,
    ) -> 'Experiment':
        """Prepare a test with `config`, or else the checkpoint's, and `apply_options`."""
        given = None if config is None else cls.read(config)  # first, as it may be a checkpoint
        launcher = options.get('launcher', 'none')
        _check_launcher(launcher)
        init_process_group(launcher, given.config.get('env_cfg', {}) if given else {})
        checkpoint: Any = (
            source if isinstance(source, Checkpoint) else share_checkpoint(os.fspath(source))
        )
        experiment = given or cls(extract_test_config(checkpoint), checkpoint.name)
        experiment.apply_options(**options)
        if given and not re.search(
            'mean|std|normalize_mid', ' '.join(options.get('cfg_options') or ())
        ):
            checkpoint.adapt_config(given.config)
        if image_dir:
            experiment.apply_options({'test_dataloader.dataset.image_dir': image_dir})
        if config is not None or work_dir:
            experiment.set_work_dir(work_dir)
        experiment.keep_stages('test')
        experiment.checkpoint = checkpoint
        experiment.locate_data(data_root, checkpoint.directory)
        experiment.checkpoint = experiment.select_held_out_model(checkpoint)
        experiment.update(load_from=checkpoint.name, resume=False)
        return experiment

    @classmethod
    def for_trained_images(
        cls,
        checkpoint: Checkpoint,
        config: ConfigSource | None,
        *,
        data_root: PathLike | None,
        cfg_options: Mapping | None,
    ) -> 'Experiment':
        """Make each training image the test data, once and without the training pipeline."""
        source = cls.read(Config(checkpoint.config.to_dict()) if config is None else config)
        source.apply_options(cfg_options)
        if not (loader := source.config.to_dict().get('train_dataloader')):
            raise ConfigError(f'{source.name if config else checkpoint.name} has no training data.')
        dataset = config_sanitizer.remove_keys(loader['dataset'], ('pipeline',))
        while dataset['type'] in ('ClassBalancedDataset', 'RepeatDataset'):
            dataset = dataset['dataset']
        for inner in get_inner_datasets(dataset):
            if inner['type'] == 'LabelledImages' and inner.get('split', 'train') in WRITING_SPLITS:
                inner['split'] = 'trained'  # 'train' would include images that were added later
        if config is None:
            dataset = config_sanitizer.sanitize_dataset_config(dataset)
        experiment = cls(Config({'test_dataloader': {'dataset': dataset}}))
        experiment.checkpoint = checkpoint
        experiment.locate_data(data_root, checkpoint.directory)
        return experiment

    def select_held_out_model(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint's validation model, if the test images are its validation split."""
        return select_model_for_loader(checkpoint, self.config.test_dataloader, self.splits)

    def update(self, **settings: Any) -> None:
        """Replace top-level settings."""
        self.config.update(settings)

    def override(self, **settings: Any) -> None:
        """Replace top-level settings for this run alone: its saved config keeps the old ones."""
        self._saved_settings = {
            key: self.config.get(key) for key in settings
        } | self._saved_settings
        self.update(**settings)

    def apply_options(
        self, cfg_options: Mapping | None = None, fast: bool | None = None, launcher: str = 'none'
    ) -> None:
        """Merge dotted settings, such as {'train_cfg.max_epochs': 5}, and the shared options."""
        config, options = self.config, _convert_paths(dict(cfg_options or {}))
        self._has_image_dir_option |= 'image_dir' in str(options)
        known = {*RUNNER_SETTINGS, *config}
        for section in sorted({key.partition('.')[0] for key in options} - known):
            hint = suggest_name(section, known) or ' Give a path, such as train_cfg.max_epochs.'
            raise ConfigError(f'The config has no setting {section}.{hint}')
        try:
            config.merge_from_dict(options)
        except (TypeError, KeyError) as error:
            reason = get_first_line(error).partition('. ')[0]
            raise ConfigError(f'`cfg_options` do not fit the config: {reason}') from error
        if not isinstance(seed := (config.get('randomness') or {}).get('seed'), int | None):
            raise ConfigError(f'randomness.seed must be an integer, got {seed!r}.')
        _check_launcher(launcher)
        config.launcher = launcher
        if fast is False:
            config.fast = False
        elif fast and not isinstance(config.get('fast'), dict):
            config.fast = dict(bf16=None)  # not True, which would reject a later `fast.bf16=False`

    def add_head(self, method: str, cfg_options: Mapping) -> dict:
        """Apply `cfg_options` and then replace the head. Return the options that are the head's."""
        head_options = {k: v for k, v in cfg_options.items() if k.startswith('model.head')}
        self.apply_options({k: v for k, v in cfg_options.items() if k not in head_options})
        self.config = add_head(self.config, method)
        if 'made_with' in self.config:
            self.config.made_with.method = method
        return head_options

    def set_initial_weights(self, backbone: PathLike | None, model: Checkpoint | None) -> None:
        """Start from a file of backbone weights, or from a whole checkpoint."""
        if backbone:
            set_backbone_weights(
                self.config, backbone if '://' in str(backbone) else resolve_path(backbone)
            )
            with suppress(UsageError):  # the file may be no checkpoint of ours
                self.history = (
                    Checkpoint(backbone).data_record if '://' not in str(backbone) else None
                )
        if model:
            self.update(
                load_from=model.name if '://' in model.name else str(resolve_path(model.name))
            )

    def set_work_dir(self, work_dir: PathLike | None, suffix: str = '') -> None:
        """Use `work_dir`, or else the config's, or else one named after the config."""
        path = (
            work_dir or self.config.get('work_dir') or f'work_dirs/{Path(self.name).stem}{suffix}'
        )
        self.config.work_dir = os.path.expanduser(path)

    def keep_stages(self, *stages: str) -> None:
        """Remove what a run of `stages`, such as 'train' and 'val', must not build."""
        if not self.config.get(f'{stages[0]}_dataloader'):
            raise ConfigError(f'{self.name} has no {stages[0]}_dataloader.')
        for stage in STAGE_KEYS.keys() - stages:
            self.update(**dict.fromkeys(STAGE_KEYS[stage]))
        if 'train' not in stages and (hooks := self.config.get('custom_hooks')):
            self.update(custom_hooks=[h for h in hooks if 'EarlyStopping' not in str(h['type'])])

    def get_loaders(self) -> dict[str, Any]:
        loaders = {s: self.config.get(f'{s}_dataloader') for s in ('train', 'val', 'test')}
        return {stage: loader for stage, loader in loaders.items() if loader}

    def locate_data(self, data_root: PathLike | None, split_directory: PathLike) -> None:
        """Point every loader at `data_root`, and at the split file in `split_directory`."""
        for loader in self.get_loaders().values():
            self.locate_dataset(loader['dataset'], data_root, split_directory)

    def locate_dataset(
        self, dataset: dict, data_root: PathLike | None, split_directory: PathLike
    ) -> None:
        first, *others = get_inner_datasets(dataset)
        if others and data_root:
            raise UsageError('`data_root` is ambiguous for several datasets. Use `cfg_options`.')
        if data_root:
            first['data_root'] = os.path.expanduser(data_root)
            if first.get('image_dir') and not self._has_image_dir_option:
                first['image_dir'] = None if _has_own_images(first) else first['image_dir']
        # Several datasets cannot share a split file, which knows an image by its inner path.
        if others or first.get('type') != 'LabelledImages':
            return
        named = first.get('split_file') and resolve_path(first['split_file'])
        own = resolve_path(split_directory) / SPLIT_FILE
        source = own if own.is_file() else named
        if self.checkpoint and self.checkpoint.data_record and 'train' not in self.get_loaders():
            first['split_file'] = str(own) if is_own_output(own) else None  # only to save hashing
        elif not self.config.get('train_dataloader'):
            first['split_file'] = source and str(source)
        elif named in (None, self._source_split) or (named.parent / LOCK_FILE).exists():
            # A new run starts from a copy of the source's split, and so holds out the same images.
            self.splits[str(own)] = self.splits.get(str(own)) or SavedSplit(source)
            first['split_file'] = str(own)

    def set_training_options(
        self,
        *,
        epochs: int | None,
        adversarial: Any,
        amp: bool,
        auto_scale_lr: bool,
        resume: bool | PathLike,
    ) -> None:
        """Apply those options of `train_model` that are no plain setting."""
        config = self.config
        if epochs:
            if 'max_epochs' not in config.train_cfg:
                raise ConfigError('`epochs` needs a config that trains by epochs.')
            config.train_cfg.max_epochs = epochs
        if adversarial:
            hook = dict(get_adversarial_config(config), type='AdversarialHook', eps=adversarial)
            config.default_hooks = dict(config.get('default_hooks') or {}, adversarial=hook)
        if amp:
            config.optim_wrapper.type = 'AmpOptimWrapper'
        if auto_scale_lr:
            if 'base_batch_size' not in config.get('auto_scale_lr', {}):
                raise ConfigError(
                    '`auto_scale_lr` needs auto_scale_lr.base_batch_size in the config.'
                )
            config.auto_scale_lr.enable = True
        if resume:
            self.override(resume=True, load_from=None if resume is True else os.fspath(resume))

    def enable_tta(self) -> dict:
        """Add mirror images to the test as MMPretrain's script does, and return the TTA model."""
        config = self.config
        for inner in get_inner_datasets(config.test_dataloader.dataset):
            *steps, pack = inner['pipeline']
            flips = [dict(type='RandomFlip', prob=probability) for probability in (1.0, 0.0)]
            default = [*steps, dict(type='TestTimeAug', transforms=[flips, [pack]])]
            inner['pipeline'] = config.get('tta_pipeline', default)
        # Attacks and branches describe the model on a single view.
        metrics = get_metric_configs(config.test_evaluator)
        kept = [m for m in metrics if m['type'] not in ('Robustness', 'BranchAccuracy')]
        self.update(test_evaluator=kept or [dict(type='Accuracy')], fast=False)
        return config.get('tta_model', dict(type='mmpretrain.AverageClsScoreTTA'))

    def build_dataset(self, stage: str, history: DataRecord | None = None) -> Any:
        """Build a dataset without a runner, for a model with `history`. No split is saved."""
        dataset = deepcopy(self.config[f'{stage}_dataloader']['dataset'])
        for inner in get_inner_datasets(dataset):
            if 'LabelledImages' in str(inner['type']):
                split = fetch_split(inner, self.splits)
                split.history, inner['saved_split'] = history, split
                if self.checkpoint:  # so that the data may lack some classes
                    inner.setdefault('classes', self.checkpoint.classes)
        with DefaultScope.overwrite_default_scope('mmpretrain'):
            return DATASETS.build(dataset)

    def build_runner(self) -> Any:
        """Build the runner, whose loaders have the defaults of MMPretrain's scripts."""
        for stage, loader in self.get_loaders().items():
            loader.setdefault('collate_fn', {'type': 'default_collate'})
            loader.setdefault('pin_memory', get_device() != 'cpu')
            loader['persistent_workers'] = bool(
                loader.get('num_workers') and loader.get('persistent_workers', stage != 'test')
            )
        if not self.config.get('model'):
            raise ConfigError('The config has no model.')
        is_default = self.config.setdefault('runner_type', 'FGRegRunner') == 'FGRegRunner'
        with translate_build_errors('runner'):
            runner = (ConsoleRunner.from_cfg if is_default else RUNNERS.build)(self.config)
        if isinstance(runner, FGRegRunner):
            runner.checkpoint, runner.splits = self.checkpoint, self.splits
            runner.provenance.history = self.history
            runner.saved_name, runner.saved_settings = self.saved_name, self._saved_settings
        return runner

    @contextmanager
    def open_runner(self) -> Iterator[Any]:
        """Yield the runner, and restore the caller's logging and random state afterwards.

        Without a work directory the log is temporary. A run that is rejected leaves no log.
        """
        with ExitStack() as stack:
            if not self.config.get('work_dir'):
                directory = stack.enter_context(TemporaryDirectory(prefix=TEMPORARY_PREFIX))
                self.update(work_dir=directory)
                vars(self.config)['_format_python_code'] = False  # slow, for a file nobody reads
            stack.enter_context(preserve_process_state())
            runner = self.build_runner()
            try:
                yield runner
            except UsageError:
                if 'train/lr' not in runner.message_hub.log_scalars and runner.rank == 0:
                    with suppress(OSError):
                        shutil.rmtree(runner.log_dir)
                raise


def build_runner(config: Config) -> Any:
    """Build the runner of a complete config."""
    return Experiment(config).build_runner()
