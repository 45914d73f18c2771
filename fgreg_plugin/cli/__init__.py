"""Runs an `fgreg` command that `fgreg_launcher` has parsed, and turns errors into one line."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence

from fgreg_launcher import INTERRUPTED, import_plugin, parse_arguments

from ..errors import UsageError, escape_text, get_first_line
from ..signals import handle_signals
from .predict import run_predict


def describe_error(error: Exception) -> str | None:
    """Return the message for a fault of the settings, files or machine; None for any other."""
    if isinstance(error, UsageError | OSError) and str(error).startswith('Caught '):
        # A loader's worker raised it, and torch made its traceback the message.
        return str(error).rpartition(f'{type(error).__name__}: ')[2].strip()
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, FileExistsError) and error.filename:
        return f'{error.filename} is a file, where a directory is needed.'
    if isinstance(error, OSError):
        location = f'{error.filename}: ' if error.filename else ''
        return location + error.strerror if error.strerror else get_first_line(error)
    if isinstance(error, getattr(sys.modules.get('torch'), 'OutOfMemoryError', None) | MemoryError):
        return f'Out of memory. Use smaller batches or images. ({get_first_line(error)})'
    if isinstance(error, RuntimeError) and 'mat1 and mat2' in str(error):
        return f"The head's in_channels is not the backbone's width: {get_first_line(error)}"
    return None


def _load_command(name: str) -> Callable[..., None]:
    if name == 'predict':  # which imports torch only if it needs it
        return run_predict
    import_plugin()
    from .commands import COMMANDS

    return COMMANDS[name]


def run_command(arguments: argparse.Namespace) -> int:
    """Run a parsed command, and return its exit status."""
    options = vars(arguments).copy()
    command, flags = options.pop('command'), options.pop('flags')
    os.environ.setdefault('LOCAL_RANK', options.pop('local_rank', None) or '0')
    logging.raiseExceptions = False  # or a full disk would give a traceback for each log line
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding='utf-8', errors='backslashreplace')
    try:
        with handle_signals():
            _load_command(command)(**options)
            sys.stdout.flush()
    except BrokenPipeError:  # as under `head`; Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if command in ('predict', 'test', 'robustness') else 141
    except Exception as error:
        if (message := describe_error(error)) is None:
            raise
        message = re.sub(r'`(\w+)`', lambda match: flags.get(match[1], match[0]), message)
        print(escape_text(f'fgreg {command}: error: {message}'), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f'fgreg {command}: interrupted', file=sys.stderr)
        return INTERRUPTED
    if options.get('launcher', 'none') != 'none':
        import torch

        torch.distributed.destroy_process_group()
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse_arguments(argv)
    except SystemExit as exit:
        return int(exit.code or 0)
    return run_command(arguments)
