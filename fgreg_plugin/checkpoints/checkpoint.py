"""`Checkpoint`: a saved model with its config, classes and training images."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict
from mmengine.logging import print_log
from mmengine.runner.checkpoint import CheckpointLoader, load_state_dict
from torch import Tensor, nn

from ..datasets.class_table import Classes, check_same_classes, lacks_class_count
from ..datasets.common import get_inner_datasets
from ..datasets.image_identity import DataRecord
from ..datasets.saved_split import SPLIT_FILE, SavedSplit
from ..errors import CheckpointError, ConfigError, UsageError
from ..files import resolve_path
from ..models import complete_head
from .config_sanitizer import TRAINING_KEYS, remove_keys
from .saved_config import decode_paths, parse_config

FORMAT_VERSION = 2  # 1 has no `meta['fgreg']`, absolute paths, and its data in `split.json`
WRAPPER_PREFIXES = ('module', '_orig_mod')  # of DistributedDataParallel and torch.compile
CROSS_VALIDATION_KEY = 'cross_validation'  # in the checkpoints of `FrozenBackboneLoop`
type CheckpointSource = str | os.PathLike | Checkpoint


def check_checkpoint_exists(name: str) -> None:
    path = Path(name).expanduser()
    if path.is_dir():
        raise CheckpointError(f'{name} is a directory. Give a checkpoint in it, such as model.pth.')
    if '://' not in name and not path.is_file():
        raise CheckpointError(f'The checkpoint {name} does not exist, or is not a file.')


def serialize_cross_validation(
    backbone_data: DataRecord | None, split_data: DataRecord, head: dict[str, Tensor] | None
) -> dict[str, Any]:
    """Return the value of `CROSS_VALIDATION_KEY`.

    Args:
        backbone_data: The images that the frozen backbone had been trained on.
        split_data: The record of the training split, without the drawn validation images.
        head: The weights of the head that was fitted on that split.
    """
    return {
        'backbone_data': backbone_data and backbone_data.serialize(),
        'validation_data': split_data.merge(backbone_data or split_data).serialize(),
        'validation_head': head and {key: value.cpu() for key, value in head.items()},
    }


class Checkpoint:
    """A checkpoint of this plugin or of MMPretrain, read once and without running its code.

    Attributes:
        name: The path or URL that it was read from.
        content: The saved dict. With EMA, its 'state_dict' holds the averaged weights.
        classes: The name of each label, if they were saved.
        is_validation_model: Whether `select_held_out_model` has replaced the head.
    """

    is_validation_model = False

    def __init__(self, source: str | os.PathLike) -> None:
        check_checkpoint_exists(name := os.fspath(source))
        content = CheckpointLoader.load_checkpoint(name, 'cpu', logger='silent')
        if not (isinstance(content, dict) and 'state_dict' in content):
            content = {'state_dict': content}
        if not all(isinstance(content.get(key, {}), dict) for key in ('state_dict', 'meta')):
            raise CheckpointError(f'{name} is not a checkpoint.')
        for key, value in content['state_dict'].items():
            if isinstance(value, Tensor) and value.isnan().any():
                raise CheckpointError(f'{name} has NaN in {key}: its training diverged.')
        self.name, self.content, self.meta = name, content, content.get('meta', {})
        self.directory = resolve_path(name).parent
        self.classes: Classes = self.meta.get('dataset_meta', {}).get('classes')
        self.format_version = self.meta.get('fgreg', {}).get('format_version', 1)
        if self.format_version > FORMAT_VERSION:
            raise CheckpointError(
                f'{name} has format version {self.format_version}, but this release reads up to '
                f'{FORMAT_VERSION}. Upgrade fgreg_plugin.'
            )

    @classmethod
    def open(cls, source: CheckpointSource) -> 'Checkpoint':
        """Read `source`, unless it is a `Checkpoint` already."""
        return source if isinstance(source, Checkpoint) else cls(source)

    @cached_property
    def config(self) -> ConfigDict:
        """The training config as plain data. Sanitize any part before building it."""
        if not self.meta.get('cfg'):
            raise CheckpointError(f'{self.name} holds no config. Give its config as `config`.')
        try:
            return ConfigDict(decode_paths(parse_config(self.meta['cfg']), self.directory))
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f'The config in {self.name} is not plain data ({error}). Give its file as `config`.'
            ) from error

    @cached_property
    def data_record(self) -> DataRecord | None:
        """The images of `LabelledImages` that it has trained on and held out, if recorded."""
        if self.format_version > 1:
            stored = self.meta['fgreg']['data']
            return stored and DataRecord.deserialize(stored)
        if 'split_file' not in self.meta.get('cfg', ''):
            return None
        # The file beside it comes first: a later run may have taken the recorded path.
        dataset = get_inner_datasets(self.config.get('train_dataloader') or {})[0]
        paths = (self.directory / SPLIT_FILE, Path(dataset.get('split_file') or '').expanduser())
        path = next((path for path in paths if path.is_file()), None)
        return SavedSplit(path).get_data_record() if path else None

    @property
    def backbone_record(self) -> DataRecord | None:
        """The part of `data_record` that remains when the head is fitted again."""
        if CROSS_VALIDATION_KEY not in self.content:
            return self.data_record
        stored = self.content[CROSS_VALIDATION_KEY]['backbone_data']
        return stored and DataRecord.deserialize(stored)

    @property
    def has_validation_model(self) -> bool:
        """Whether it also holds a head that was fitted without the drawn validation images."""
        stored = self.content.get(CROSS_VALIDATION_KEY, {})
        return bool(stored.get('validation_head')) and not self.is_validation_model

    def select_held_out_model(self, digests: Collection[str]) -> 'Checkpoint':
        """Return the validation model if `digests` hold most of its validation images, else self.

        The final head has trained on those images, and so could not be scored on them.
        """
        if not (self.has_validation_model and self.data_record):
            return self
        stored = self.content[CROSS_VALIDATION_KEY]
        record = DataRecord.deserialize(stored['validation_data'])
        validation_digests = record.held_out - self.data_record.held_out
        if 2 * len(validation_digests.intersection(digests)) <= len(validation_digests):
            return self
        selected, weights = copy(self), self.content['state_dict'] | stored['validation_head']
        selected.content = self.content | {'state_dict': weights}
        selected.data_record, selected.is_validation_model = record, True
        return selected

    def check_classes(self, class_tables: dict[str, Classes]) -> None:
        check_same_classes({self.name: self.classes, **class_tables})

    def restore_settings(self, config: Any) -> list[str]:
        """Give `config` the settings that the weights depend on, and return those that differed."""
        try:
            saved = self.config
            self.get_model_config(saved)
        except UsageError:  # it has no usable config, which may be why another one is given
            return []
        changed: list[str] = []
        heads = [(c.get('model') or {}).get('head') or {} for c in (saved, config)]
        preprocessors = [
            (c.get('model') or {}).get('data_preprocessor') or c.get('data_preprocessor') or {}
            for c in (saved, config)
        ]
        for key in ('mean', 'std'):
            expected, actual = (part.get(key) for part in preprocessors)
            if expected and actual and [*expected] != [*actual]:
                preprocessors[1][key], changed = expected, [*changed, key]
        expected, actual = (bool(head.get('normalize_mid')) for head in heads)
        if expected != actual and 'SPS' in str(heads[1].get('type')):
            heads[1]['normalize_mid'], changed = expected, [*changed, 'normalize_mid']
        return changed

    def adapt_config(self, config: Any) -> None:
        """Complete a trusted config in place, so that it computes the function that was trained."""
        config.allow_partial_backbone = True
        complete_head(config)
        if changed := self.restore_settings(config):
            message = f"Using the {' and '.join(changed)} of {self.name}, not the config's."
            print_log(message, 'current', logging.WARNING)

    def get_model_config(self, config: dict) -> dict:
        """Return the model of `config` as the runner completes it, without its initial weights."""
        if not isinstance(config.get('model'), dict):
            raise ConfigError('The config has no model.')
        model = {'data_preprocessor': config.get('data_preprocessor'), **config['model']}
        model = remove_keys(model, TRAINING_KEYS)
        if self.classes and lacks_class_count(model.get('head')):
            model['head']['num_classes'] = len(self.classes)
        return model

    def get_weights(self, model: nn.Module) -> dict[str, Any]:
        """Return the saved weights under the keys that they have in `model`."""
        weights, model_keys = type(saved := self.content['state_dict'])(), model.state_dict().keys()
        for key, value in saved.items():
            while key not in model_keys and key.partition('.')[0] in WRAPPER_PREFIXES:
                key = key.partition('.')[2]
            key = key if key in model_keys else key.replace('._orig_mod.', '.')
            if key in model_keys or not key.startswith('data_preprocessor.'):  # the mean and std
                weights[key] = value
        return weights

    @contextmanager
    def translate_mismatch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = ' '.join(str(error).split()).rpartition('do not match exactly ')[2][:300]
            raise CheckpointError(
                f"{self.name} does not fit the config's model: {reason}"
            ) from error

    def load_into(self, model: nn.Module) -> None:
        """Load every weight into `model`, or raise. MMEngine would load a part and continue."""
        with self.translate_mismatch():
            load_state_dict(model, self.get_weights(model), strict=True)
