"""The errors that a caller can act on. `fgreg` prints them without a traceback.

A message names a Python parameter in backticks, such as `work_dir`; the CLI prints its flag.
"""

import math
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any


class UsageError(ValueError):
    """An invalid argument, setting or file. The base class of this package's errors."""

    def __str__(self) -> str:
        return escape_text(super().__str__())


class ConfigError(UsageError):
    """A config cannot be read or built."""


class DataError(UsageError):
    """A dataset, a label file or an image cannot be used."""


class MissingFileError(DataError, FileNotFoundError):
    """An image or a dataset does not exist."""


class CheckpointError(UsageError):
    """A checkpoint is missing, damaged or unsafe, or does not match the model."""


class OutputExistsError(UsageError):
    """An output path holds a file that this package did not write, or that was edited since."""


class DivergenceError(UsageError):
    """The weights or the loss became NaN or infinite in training."""


def check_counts(**counts: int | None) -> None:
    """Raise unless each keyword argument is None or a positive integer."""
    for name, value in counts.items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise UsageError(f'`{name}` must be a positive integer, got {value!r}.')


def check_finite(outputs: Any) -> None:
    """Raise on NaN or infinite values in a tensor or an array: `argmax` would hide them."""
    if not (abs(outputs) < math.inf).all():
        raise UsageError('The model gives NaN or infinite logits. Its training may have diverged.')


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return ' Did you mean X?' for the closest known names, or '' if none is close."""
    matches = get_close_matches(name, list(known_names), 2)
    return f' Did you mean {" or ".join(matches)}?' if matches else ''


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's error message, at most 300 characters long."""
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    return str(text).strip().partition('\n')[0][:300] or type(error).__name__


def format_examples(items: Sequence[str], separator: str = ', ', limit: int = 3) -> str:
    """Join the first `limit` items, and count the rest."""
    remainder = [f'and {len(items) - limit:,} more'] if len(items) > limit else []
    return separator.join([*items[:limit], *remainder])


def escape_text(text: str) -> str:
    """Escape control characters and undecodable bytes, which a terminal would act on or reject."""
    return re.sub(
        r'[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]', lambda match: ascii(match[0])[1:-1], text
    )
