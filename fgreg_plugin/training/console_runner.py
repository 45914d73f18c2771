"""The runner of the API: a short console log, and config faults as `ConfigError`."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from mmengine.registry import Registry
from mmpretrain import registry

from ..datasets.class_table import describe_class_directories
from ..datasets.common import get_inner_datasets
from ..engine import FGRegRunner
from ..engine.frozen import is_frozen_fit
from ..errors import ConfigError, UsageError, escape_text, get_first_line, suggest_name

LOG_FILE_DETAILS = re.compile(
    r"""\s*-+\nSystem.environment: | Config:\n | Hooks.will.be | Exp.name: | paramwise_options
    | Distributed.training.is.not.used | Checkpoints.will.be.saved | Saving.checkpoint.at
    | \S+.is.skipped.since.its.requires_grad | "FileClient" | "HardDiskBackend"
    | Fast.path,.\w+.data: | Auto.resumed.from
    | Epoch\(test\).\[\d+/\d+\]\s+\w+/  # metrics, which the caller gets as a result
    """,
    re.VERBOSE,
)
SHORT_EPOCH = re.compile(
    r'Epoch\(train\)\s+\[\d*[1-9]\]'
)  # all but every tenth, on cached features
TEMPORARY_PREFIX = 'fgreg-temporary-'  # of a work directory that is deleted with its log
BUILD_ERRORS = (AssertionError, FileNotFoundError, ImportError, KeyError, TypeError, ValueError)


def _make_unknown_type_error(name: str) -> ConfigError:
    registries = [item for item in vars(registry).values() if isinstance(item, Registry)]
    known = {
        key for item in registries for r in (item, item.parent or item) for key in r.module_dict
    }
    hint = suggest_name(name, known) or ' Is its module in custom_imports?'
    return ConfigError(f'The config has the unknown type {name}.{hint}')


@contextmanager
def translate_build_errors(part: str, loader: Any = None) -> Iterator[None]:
    """Raise a `ConfigError` for the types with which libraries reject a config's `part`."""
    try:
        yield
    except UsageError:
        raise
    except BUILD_ERRORS as error:
        reason = get_first_line(error)
        if match := re.match(r'(\S+) is not in the \S+ registry', reason):
            raise _make_unknown_type_error(match[1]) from error
        if match := re.search(r"unexpected keyword argument '(\w+)'", reason):
            raise ConfigError(f"The config's {part} has the unknown option {match[1]}.") from error
        if isinstance(error, KeyError):  # a failed lookup is a fault of the code
            raise
        if isinstance(loader, dict) and isinstance(loader['dataset'], dict):
            reason = reason.partition('. ')[0].rstrip('.') + '.'
            reason += describe_class_directories(get_inner_datasets(loader['dataset'])[0])
        raise ConfigError(f"The config's {part} cannot be built: {reason}") from error


def _wrap_builder(name: str, loader: str = '') -> Callable:
    def build(self: Any, config: Any) -> Any:
        with translate_build_errors(name, getattr(self, loader, None)):
            return getattr(FGRegRunner, f'build_{name}')(self, config)

    return build


class _ConsoleFormatter(logging.Formatter):
    """Omits the date and the logger's name, which take half of a terminal's line."""

    def format(self, record: logging.LogRecord) -> str:
        level = f'{record.levelname}: ' if record.levelno > logging.INFO else ''
        return level + escape_text(super().format(record))


class ConsoleRunner(FGRegRunner):
    """Leaves the environment, the config and such details to the log file, unless debugging."""

    build_model = _wrap_builder('model', '_train_dataloader')
    build_param_scheduler = _wrap_builder('param_scheduler')
    build_train_loop = _wrap_builder('train_loop', '_train_dataloader')
    build_val_loop = _wrap_builder('val_loop', '_val_dataloader')
    build_test_loop = _wrap_builder('test_loop', '_test_dataloader')

    def build_optim_wrapper(self, config: Any) -> Any:
        name = (config.get('optimizer') or {}).get('type') if isinstance(config, dict) else None
        if (
            isinstance(name, str) and registry.OPTIMIZERS.get(name) is None
        ):  # MMEngine does not check
            raise _make_unknown_type_error(name)
        with translate_build_errors('optim_wrapper'):
            return super().build_optim_wrapper(config)

    def _log_env(self, env_cfg: dict) -> None:
        """Skip the environment and the config, which take a second, if nobody can read them."""
        is_discarded = Path(self.work_dir).name.startswith(TEMPORARY_PREFIX)
        if not is_discarded or self.cfg.get('log_level') == 'DEBUG':
            super()._log_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler) and handler.stream:
                handler.stream.reconfigure(encoding='utf-8', errors='backslashreplace')
            elif handler.level > logging.DEBUG:
                handler.addFilter(lambda record: not LOG_FILE_DETAILS.match(str(record.msg)))
                if is_frozen_fit(self.cfg):
                    handler.addFilter(lambda record: not SHORT_EPOCH.match(str(record.msg)))
                handler.setFormatter(_ConsoleFormatter())
        return logger
