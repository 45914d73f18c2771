"""Finds and reads configs: files, shipped names, and the one inside a checkpoint."""

import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

from mmengine.config import Config
from mmengine.hub import get_config

from ..checkpoints import Checkpoint, config_sanitizer
from ..errors import (
    CheckpointError,
    ConfigError,
    get_first_line,
    suggest_name,
)
from ..models import reset_default_class_count

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed from a wheel; beside it in a checkout.
CONFIG_DIR = next(
    path for path in (_PACKAGE / 'configs', _PACKAGE.parent / 'configs') if path.is_dir()
)
RUNTIME_CONFIG = CONFIG_DIR / '_base_' / 'runtime.py'
type PathLike = str | os.PathLike
type ConfigSource = PathLike | Config


def list_shipped_configs() -> list[str]:
    return sorted(path.stem for path in CONFIG_DIR.glob('*.py'))


def _find_config_file(name: str) -> Path:
    if (file := Path(name).expanduser()).is_file():
        if file.suffix == '.pth':
            raise ConfigError(
                f'{name} is a checkpoint, where a config is expected. A config comes before its '
                'checkpoint, and test images go in `data`.'
            )
        return file
    known = list_shipped_configs() + [
        f'baselines/{p.stem}' for p in CONFIG_DIR.glob('baselines/*.py')
    ]
    if (stem := name.removeprefix('configs/').removesuffix('.py')) in known:
        return CONFIG_DIR / f'{stem}.py'
    if file.is_dir():
        raise ConfigError(f'{name} is a directory, not a config. To train on images, use `data`.')
    hint = suggest_name(stem, known) or f' Those are in {CONFIG_DIR}.'
    if f'baselines/{stem}' in known:
        hint = f' Did you mean baselines/{stem}?'
    raise ConfigError(f'{name} is neither a file nor a shipped config.{hint}')


def read_config(source: PathLike, *, keep_class_count: bool = False) -> Config:
    """Read a file, a shipped config by name or 'mmpretrain::PATH'."""
    name = os.fspath(source)
    file = None if '::' in name else _find_config_file(name)
    sys.path.append(os.getcwd())  # for `custom_imports`, as under `python -m`
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', 'pkg_resources')  # which MMEngine uses for '::'
            config = Config.fromfile(file) if file else get_config(name)
    except Exception as error:  # a config is the user's code, and may raise anything
        cause = error.__cause__ or error
        reason = get_first_line(cause)
        if isinstance(cause, SyntaxError):
            reason = f'{cause.msg} in line {cause.lineno}: {(cause.text or "").strip()}'
        elif isinstance(cause, ImportError):
            reason += ". Is the module's directory in PYTHONPATH?"
        raise ConfigError(f'The config {name} cannot be read: {reason}') from error
    finally:
        sys.path.pop()
    if not keep_class_count:  # a shipped config's default, which the data's count replaces
        reset_default_class_count(config)
    return config


def get_metric_configs(evaluator: dict | list | tuple | None) -> list[dict]:
    """Return the metrics of an evaluator's config: one metric, a list, or a dict with either."""
    if isinstance(evaluator, dict):
        return get_metric_configs(evaluator['metrics']) if 'metrics' in evaluator else [evaluator]
    return list(evaluator or ())


def get_adversarial_config(config: Mapping) -> dict:
    """Return the settings of adversarial training; empty if the config has none."""
    return (config.get('default_hooks') or {}).get('adversarial') or {}


def extract_test_config(checkpoint: Checkpoint) -> Config:
    """Return our runtime config with a checkpoint's sanitized model, test data and metrics."""
    saved = checkpoint.config.to_dict()
    stage = 'test' if saved.get('test_dataloader') else 'val'
    if not (loader := saved.get(f'{stage}_dataloader')):
        raise CheckpointError(f'{checkpoint.name} names no test data. Give a `config` that does.')
    metrics = get_metric_configs(saved.get(f'{stage}_evaluator'))
    config = Config.fromfile(RUNTIME_CONFIG)
    config.update(
        model=config_sanitizer.sanitize_model_config(checkpoint.get_model_config(saved)),
        test_dataloader={
            'dataset': config_sanitizer.sanitize_dataset_config(loader['dataset']),
            'batch_size': int(loader.get('batch_size', 1)),
            'num_workers': min(int(loader.get('num_workers', 0)), os.cpu_count() or 1),
            'sampler': {'type': 'DefaultSampler', 'shuffle': False},
        },
        test_evaluator=config_sanitizer.sanitize_metric_configs(metrics),
        fast=saved.get('fast') not in (None, False) and {'bf16': None},
    )
    return config
