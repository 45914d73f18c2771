"""`FGRegRunner`: MMEngine's Runner with start-up checks, a `WorkDir` and the fast loops."""

import multiprocessing
import warnings
from copy import deepcopy
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import barrier, broadcast_object_list, is_main_process
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.registry import RUNNERS
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.runner.checkpoint import load_state_dict
from torch import nn

from ..checkpoints import Checkpoint
from ..datasets import class_table
from ..datasets.saved_split import SPLIT_FILE, SavedSplit, fetch_split
from ..errors import CheckpointError
from ..files import write_atomically
from ..models import complete_head
from ..signals import raise_pending_signal
from .batch_checks import check_training_batches
from .distributed import (
    EvaluationBarrierHook,
    init_process_group,
    owns_work_dir,
    share_checkpoint,
    wrap_for_cpu,
)
from .divergence import DivergenceHook
from .extension_points import TrainingDataHook
from .fast import FastTrainLoop, select_loop
from .frozen import FrozenBackboneLoop, ValidationModelHook, is_frozen_fit
from .initial_weights import protect_pretrained_weights, transfer_head
from .provenance import ProvenanceHook, copy_loader_config, select_model_for_loader
from .resuming import MissedValidationHook, follow_configured_schedule, restore_data_position
from .work_dir import MODEL_FILE, WorkDir

OPTIONAL_HOOKS = ('adversarial', 'diagnostics')
_run_numbers = count(1)


@RUNNERS.register_module()
class FGRegRunner(Runner):
    """Trains and tests as MMEngine's Runner does, with start-up checks and the fast path.

    It runs on several CPU processes, takes the class count from the data, rejects classes or a
    checkpoint that do not fit, stops a run that diverges, and writes nothing but its log until
    training starts. With `fast = dict()` in the config it runs the fast loops.

    Attributes:
        checkpoint: The one in `load_from`, if the caller has read it already.
        splits: The split of each `split_file`. The runner saves them when training starts.
        saved_name: The name of the saved config. By default its file's, which is never replaced.
        saved_settings: Settings that the saved config has in place of this run's.
    """

    _load_from: str | None
    _has_loaded: bool
    _resume: bool
    _val_loop: Any
    _timestamp: str
    _train_dataloader: Any
    _val_dataloader: Any
    _test_dataloader: Any
    is_training = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.checkpoint: Checkpoint | None = None
        self.splits: dict[str, SavedSplit] = {}
        self.saved_name: str | None = None
        self.saved_settings: dict[str, Any] = {}
        self._class_tables: dict[str, Any] = {}
        self.provenance = ProvenanceHook()
        # Runners of one name share their logger and best score, and MMEngine adds only the second.
        source = Path(getattr(kwargs.get('cfg'), 'filename', None) or 'run').stem
        name = f'{kwargs.pop("experiment_name", None) or source}_{next(_run_numbers)}'
        super().__init__(*args, experiment_name=name, **kwargs)
        for hook in (DivergenceHook(), MissedValidationHook(), self.provenance):
            self.register_hook(hook)
        if self.distributed:
            self.register_hook(EvaluationBarrierHook())

    @classmethod
    def from_cfg(cls, cfg: Any) -> Any:
        """Build the runner from a copy of `cfg` in which ACAD or SPS is completed and checked."""
        cfg = deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        feature_summary = complete_head(cfg)
        runner = super().from_cfg(cfg)
        if feature_summary:
            runner.logger.info(feature_summary)
        return runner

    @property
    def classifier(self) -> Any:
        """The model without its distributed or test-time augmentation wrapper."""
        is_wrapped = is_model_wrapper(self.model) or isinstance(self.model, BaseTTAModel)
        return self.model.module if is_wrapped else self.model

    def setup_env(self, env_cfg: dict) -> None:
        init_process_group(self.launcher, env_cfg)
        multiprocessing.set_start_method(None, force=True)  # or MMEngine warns as it sets its own
        super().setup_env(env_cfg)
        self.directory = WorkDir(self.work_dir)
        names = [self.directory.create_log_directory(self.timestamp) if is_main_process() else '']
        broadcast_object_list(names)
        self._timestamp = names[0]
        self._owns_directory = owns_work_dir(self.directory.path / self.timestamp)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        raise_pending_signal()
        super().call_hook(fn_name, **kwargs)

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        """Let None switch off our hooks, as MMEngine does for its own."""
        disabled = [name for name in OPTIONAL_HOOKS if (hooks or {}).get(name) is None]
        super().register_default_hooks(
            {k: v for k, v in (hooks or {}).items() if k not in disabled}
        )

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        warnings.filterwarnings('ignore', '.*broadcast_buffers')  # MMEngine's default, deprecated
        if self.distributed and get_device() == 'cpu' and not is_model_wrapper(model):
            find_unused = self.cfg.get('find_unused_parameters', False)
            return wrap_for_cpu(model, model_wrapper_cfg, find_unused)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        if isinstance(model, dict) and class_table.lacks_class_count(model.get('head')):
            loader = self._train_dataloader or self._val_dataloader or self._test_dataloader
            loader, datasets = copy_loader_config(loader)
            for dataset in datasets:
                dataset['split'] = 'all'  # which neither decodes an image nor draws a split
            model['head']['num_classes'] = class_table.count_classes(loader)
            if 'model' in self.cfg:  # so that the saved config is complete
                self.cfg.model.head.num_classes = model['head']['num_classes']
        backbone = model.get('backbone') if isinstance(model, dict) else None
        if backbone and 'TIMMBackbone' in str(backbone['type']) and self._find_checkpoint():
            backbone['pretrained'] = False  # a download that the checkpoint would overwrite
        built = super().build_model(model)
        # Mixup and CutMix need the count too, and the head's is the one that the loss must match.
        class_count = getattr(getattr(built, 'head', None), 'num_classes', None)
        if class_count and hasattr(getattr(built, 'data_preprocessor', None), 'num_classes'):
            built.data_preprocessor.num_classes = class_count
        return built

    def _find_checkpoint(self) -> str | Path | None:
        return self._load_from or (
            self.directory.find_latest_checkpoint() if self._resume else None
        )

    def _open_checkpoint(self) -> Checkpoint | None:
        if (self._resume or self._load_from) and not (self.checkpoint or self._has_loaded):
            self.checkpoint = share_checkpoint(self._find_checkpoint())
            if not self.checkpoint and (initial := self.saved_settings.get('load_from')):
                self._resume = False  # nothing to resume yet, so the run starts from its weights
                self.checkpoint = share_checkpoint(initial)
            self._load_from = self.checkpoint.name if self.checkpoint else None
        return self.checkpoint

    def _attach_splits(self, loader: Any) -> Any:
        """Give each `LabelledImages` the run's split, and the checkpoint's record and classes."""
        loader, datasets = copy_loader_config(loader)
        checkpoint = self._open_checkpoint()
        if checkpoint and not self.is_training:
            checkpoint = self.checkpoint = select_model_for_loader(checkpoint, loader, self.splits)
        if checkpoint:
            is_refit = self.is_training and is_frozen_fit(self.cfg)
            self.provenance.history = (
                checkpoint.backbone_record if is_refit else checkpoint.data_record
            )
        for dataset in datasets:
            saved = fetch_split(dataset, self.splits)
            saved.history, dataset['saved_split'] = self.provenance.history, saved
            if checkpoint and not self.is_training:  # so that test data may lack some classes
                dataset.setdefault('classes', checkpoint.classes)
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):
            self._train_dataloader = self._attach_splits(self._train_dataloader)
            for hook in self.hooks:
                if isinstance(hook, TrainingDataHook):
                    hook.before_build_train_loop(self)
        built = super().build_train_loop(loop)
        if isinstance(built, FrozenBackboneLoop):
            self.register_hook(ValidationModelHook())
        elif isinstance(built, EpochBasedTrainLoop) and isinstance(loop, dict):
            check_training_batches(self.classifier, built.dataloader)
        return self._finish_loop(built, loop, 'the training data')

    def build_val_loop(self, loop: Any) -> Any:
        self._val_dataloader = self._attach_splits(self._val_dataloader)
        return self._finish_loop(super().build_val_loop(loop), loop, 'the validation data')

    def build_test_loop(self, loop: Any) -> Any:
        self._test_dataloader = self._attach_splits(self._test_dataloader)
        return self._finish_loop(super().build_test_loop(loop), loop, 'the test data')

    def _finish_loop(self, loop: Any, loop_config: Any, source: str) -> Any:
        self._class_tables |= class_table.get_class_tables(loop.dataloader.dataset, source)
        class_table.check_same_classes(self._class_tables)
        head = getattr(self.classifier, 'head', None)
        class_table.check_class_count(head, self._class_tables[source])
        for metric in getattr(getattr(loop, 'evaluator', None), 'metrics', ()):
            if self.distributed and not getattr(metric, 'collect_dir', True):
                metric.collect_device = 'gpu'  # through the process group, not through files
        if self.is_training and is_frozen_fit(self.cfg):  # which reads no image through a loop
            return loop
        return select_loop(self, loop, loop_config)

    def _maybe_compile(self, target: str) -> None:
        if not isinstance(self.train_loop, FastTrainLoop):  # which compiles its own step
            super()._maybe_compile(target)

    def _init_model_weights(self) -> None:
        if self._resume and self.checkpoint:  # it has every weight, so nothing is downloaded
            return
        with protect_pretrained_weights(self.classifier, has_checkpoint=bool(self.checkpoint)):
            super()._init_model_weights()

    def train(self) -> nn.Module:
        self.is_training = True
        try:
            with self.directory.lock():
                model = super().train()
        finally:
            self.is_training = False
        if is_frozen_fit(self.cfg):
            # Its head has seen the validation images, so `val` and `test` go by the checkpoint.
            self._load_from = str(self.directory.find_latest_checkpoint() or '') or None
            self._resume = self._has_loaded = False
            self._val_loop = self.cfg.get('val_cfg')
        return model

    def dump_config(self) -> None:
        """Do nothing: `_save_run_files` saves the config once training is sure to start."""

    def _save_run_files(self) -> None:
        save = partial(self.directory.save_file, timestamp=self.timestamp, is_resumed=self._resume)
        for key, split in self.splits.items():
            if self.directory.needs_split_copy(Path(key)):
                save(SPLIT_FILE, split.serialize())
            elif not key.startswith('\0'):
                write_atomically(Path(key), split.serialize())
        source = Path(self.cfg.filename or f'{self.timestamp}.py')
        is_source = source.resolve() == (self.directory.path / source.name).resolve()
        if self.saved_name or not is_source:
            (config := deepcopy(self.cfg)).update(self.saved_settings)
            save(self.saved_name or source.name, config.dump().encode())

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        if is_frozen_fit(self.cfg):  # added images change the folds, so only the cache is kept
            self.load_checkpoint(filename)
        else:
            super().resume(filename, *args, **kwargs)

    def load_or_resume(self) -> None:
        self._open_checkpoint()
        if not self.is_training or self._has_loaded:
            super().load_or_resume()
            return
        source = Path(self._load_from).expanduser() if self._load_from else None
        conflicts = self.directory.find_conflicting_checkpoints(source if self._resume else None)
        if source and source.resolve() in map(Path.resolve, conflicts):
            raise CheckpointError(
                f'Training from {source} would overwrite it. Use another `work_dir`, or `resume`.'
            )
        with follow_configured_schedule(self):
            super().load_or_resume()
            restore_data_position(self.train_loop)
        barrier()  # every process has listed the checkpoints before any moves
        if not self._resume and 'made_with' in self.cfg:  # it must stay beside its own split
            conflicts += self.directory.path.glob(MODEL_FILE)
        if conflicts and self._owns_directory:
            archive = self.directory.archive_checkpoints(conflicts, self.timestamp)
            self.logger.warning(f"Moved an earlier run's checkpoints to {archive}.")
        if self._owns_directory:
            self._save_run_files()

    def load_checkpoint(self, filename: str, map_location: Any = 'cpu') -> dict:
        """Load all of a checkpoint or raise. Only fine-tuning may leave out another task's head."""
        is_open = self.checkpoint and str(filename) == self._load_from
        checkpoint = Checkpoint.open(self.checkpoint if is_open else filename)  # type: ignore[arg-type]
        self.checkpoint = None  # which frees the weights
        content = checkpoint.content | {'state_dict': checkpoint.get_weights(self.classifier)}
        if self.is_training and self._resume and 'message_hub' not in content:
            raise CheckpointError(
                f'{filename} holds no training state to resume. To start from its weights, '
                f'set `cfg_options` load_from={filename}'
            )
        if (
            self.is_training
            and self._resume
            and (changed := checkpoint.restore_settings(deepcopy(self.cfg)))
        ):
            raise CheckpointError(
                f"{filename} was trained with another {changed[0]} than the config's. Resume from "
                'the config in its work directory.'
            )
        if not self.is_training or self._resume:
            checkpoint.check_classes(self._class_tables)
        else:
            classes = self._class_tables.get('the training data')
            transfer_head(content, checkpoint.classes, self.classifier, classes)
        with checkpoint.translate_mismatch():
            self.call_hook('after_load_checkpoint', checkpoint=content)
            load_state_dict(self.classifier, content['state_dict'], strict=True)
        self._has_loaded = True
        self.logger.info(f'Load checkpoint from {filename}')
        return content
