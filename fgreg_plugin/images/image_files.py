"""Finds the image files under a directory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..files import is_own_output
from .headers import FORMAT_OF_SUFFIX

THREADS = min(os.cpu_count() or 1, 16)  # for decoding
# The reasons for skipping a path, as reports print them.
NOT_AN_IMAGE = 'files without an image suffix'
OWN_OUTPUT = 'outputs of fgreg'
RESERVED = 'hidden, system or work directories that hold images'
UNREADABLE = 'unreadable paths and link cycles'

# Left by Windows, macOS, archivers and Synology drives.
_SYSTEM_NAMES = {'thumbs.db', 'desktop.ini', '__macosx', '__pycache__', '@eadir', 'icon\r'}
# `.fgreg/` alone is no marker: saving a plot into a class directory creates it too.
_WORK_DIR_MARKERS = ('.training.lock', 'last_checkpoint', '.fgreg/config.py')
# Earlier releases wrote galleries without recording them in `.fgreg/`.
_GALLERY_PANEL = re.compile(r'\d{4,}_[\w-]*\.\d+\.(grad_cam|attacked|regions|parts|filters)\.png')


def is_hidden_name(name: str) -> bool:
    """Return whether a file name starts with a dot, or is one that an operating system creates."""
    return name.startswith('.') or name.lower() in _SYSTEM_NAMES


def is_reserved_directory(path: Path) -> bool:
    """Return whether a directory is hidden or is a work directory, and so holds no data."""
    return is_hidden_name(path.name) or any(os.path.exists(path / n) for n in _WORK_DIR_MARKERS)


def has_image_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in FORMAT_OF_SUFFIX


def scan_directory(
    directory: str, ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, str | None]]:
    """Yield each path at any depth, in order of name, with the reason to skip it or else None.

    Links are followed. `ancestors` holds the real paths of the directories being scanned.
    """
    if (real_path := os.path.realpath(directory)) in ancestors:
        yield directory, UNREADABLE
        return
    entries = {entry.name: entry for entry in os.scandir(directory)}
    for name, entry in sorted(entries.items()):
        try:
            if entry.is_dir():
                if not is_reserved_directory(Path(entry.path)):
                    yield from scan_directory(entry.path, (*ancestors, real_path))
                elif _contains_images(entry.path):
                    yield entry.path, RESERVED
            elif is_hidden_name(name):
                continue
            elif ('.fgreg' in entries and is_own_output(entry.path)) or (
                'index.html' in entries and _GALLERY_PANEL.fullmatch(name)
            ):
                yield entry.path, OWN_OUTPUT
            else:
                yield entry.path, None if has_image_suffix(name) else NOT_AN_IMAGE
        except OSError:
            yield entry.path, UNREADABLE


def _contains_images(directory: str) -> bool:
    listings = (files for root, _, files in os.walk(directory) if not root.endswith('.fgreg'))
    names = (name for files in listings for name in files)
    return any(has_image_suffix(name) and not is_hidden_name(name) for name in names)


def list_images(directory: str | os.PathLike) -> tuple[list[str], list[str]]:
    """Return the paths of the images under a directory, and the skipped paths to report."""
    reasons = dict(scan_directory(os.fspath(directory)))
    images = [path for path, reason in reasons.items() if not reason]
    return images, [path for path, reason in reasons.items() if reason]
