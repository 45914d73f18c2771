"""Atomic writes, and the overwrite rule: only this package's own unchanged output is replaced.

The SHA-256 digest of an output `DIRECTORY/NAME` is recorded in `DIRECTORY/.fgreg/NAME`.
"""

import filecmp
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from .errors import OutputExistsError, UsageError

TIMESTAMP_FORMAT = '%Y%m%d_%H%M%S'
STANDALONE = ' standalone'  # marks a command's single output, unlike a file of a run or a report


@contextmanager
def atomic_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, and keeps its permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f'.{path.name}.{os.getpid()}.partial')
    try:
        with open(partial_path, 'wb', opener=partial(os.open, mode=mode)) as file:
            with suppress(FileNotFoundError, PermissionError):  # some mounts refuse chmod
                shutil.copymode(path, partial_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as on a full disk
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Write internal state, such as a cache entry. A user's result goes through `write_output`."""
    with atomic_file(path) as file:
        file.write(data)


def resolve_path(path: str | os.PathLike) -> Path:
    """Return an absolute path, with `~` expanded and links kept."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def get_cache_directory() -> Path:
    """Return `$FGREG_CACHE_DIR`, by default `~/.cache/fgreg`. It may not exist yet."""
    home = os.environ.get('XDG_CACHE_HOME') or '~/.cache'
    return Path(os.environ.get('FGREG_CACHE_DIR') or Path(home, 'fgreg')).expanduser()


def _get_record_path(path: Path) -> Path:
    return path.parent / '.fgreg' / path.name


def compute_digest(path: str | Path) -> str:
    """Return the SHA-256 digest of a file's content."""
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def is_own_output(path: str | Path, marker: str = '') -> bool:
    """Return whether `open_output` wrote this file, with `marker` if given, and it is unchanged."""
    record = _get_record_path(Path(path))
    return record.is_file() and record.read_bytes().startswith(
        f'{compute_digest(path)}{marker}'.encode()
    )


def check_output_path(path: Path, parameter: str, suffixes: tuple[str, ...] = ()) -> None:
    """Reject a requested output before any work: a file if `suffixes` is given, or a directory."""
    if not suffixes:
        if path.is_file():
            raise UsageError(f'`{parameter}` must be a directory, but {path} is a file.')
    elif path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f'`{parameter}` must name a {" or ".join(suffixes)} file, got {path}.')
    elif path.exists() and path.stat().st_size and not is_own_output(path, STANDALONE):
        raise OutputExistsError(
            f'{path} exists and is not an unchanged output of this command. Remove it, or change '
            f'`{parameter}`.'
        )


def archive_file(path: Path, timestamp: str | None = None) -> Path:
    """Move a file into `before_TIMESTAMP/` beside it, and return its new path."""
    name = f'before_{timestamp or datetime.now().strftime(TIMESTAMP_FORMAT)}'
    targets = (path.parent / (f'{name}_{n}' if n else name) / path.name for n in count())
    target = next(t for t in targets if not t.exists() or filecmp.cmp(t, path, shallow=False))
    target.parent.mkdir(exist_ok=True)
    return path.replace(target)


@contextmanager
def open_output(path: Path, marker: str = '') -> Iterator[BinaryIO]:
    """Open a result file for an atomic write. Any other file at `path` is archived, not lost."""
    with atomic_file(path) as file:
        yield file
        file.flush()
        digest = compute_digest(file.name)
        is_different = path.is_file() and path.stat().st_size and compute_digest(path) != digest
        if is_different and not is_own_output(path):
            print(f'Moved the existing {path.name} to {archive_file(path)}', file=sys.stderr)
    _get_record_path(path).parent.mkdir(exist_ok=True)
    _get_record_path(path).write_text(digest + marker)


def write_output(path: Path, data: bytes, marker: str = '') -> None:
    """Write a result file under the overwrite rule of `open_output`."""
    with open_output(path, marker) as file:
        file.write(data)


def make_paths_relative(paths: Iterable[str]) -> dict[str, str]:
    """Map paths to relative ones for a shared file, which must not reveal the user's name.

    They start at the current directory if it holds them all, and otherwise at their common one.
    If that lies above the home directory, the latter becomes `~`.
    """
    result = {path: path for path in paths}
    if absolute := [path for path in result if os.path.isabs(path)]:
        root = Path(os.path.commonpath(map(os.path.dirname, absolute)))
        home = Path.home()
        if root.is_relative_to(Path.cwd()) and Path.cwd() not in home.parents:
            root = Path.cwd()
        is_above_home = root in home.parents
        for path in absolute:
            is_private = is_above_home and Path(path).is_relative_to(home)
            start, prefix = (home, '~') if is_private else (root, '')
            result[path] = os.path.join(prefix, os.path.relpath(path, start))
    return result
