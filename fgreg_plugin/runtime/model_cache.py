"""Keeps a checkpoint's `CompiledModel` on disk, under a key of all that it depends on."""

import hashlib
import json
import os
import re
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ..files import atomic_file, compute_digest, get_cache_directory
from .calibration import Calibration
from .compiled_model import CompiledModel
from .pipeline import Step

MAX_CACHE_BYTES = 2e9
SUFFIX = '.fgreg-model'  # in NumPy's .npz format
# The packages whose code the graph comes from.
LIBRARIES = ('mmcv', 'mmengine', 'mmpretrain', 'openvino', 'timm', 'torch', 'torchvision')
CALIBRATION_PREFIX = 'calibration.'


def _describe_software() -> list[str]:
    """Identify this package by its source, and the libraries by their installation."""
    parts = [compute_digest(path) for path in sorted(Path(__file__).parents[1].rglob('*.py'))]
    origins = [Path(str(spec.origin)) for spec in map(find_spec, LIBRARIES) if spec]
    parts += [f'{origin} {origin.stat().st_mtime_ns}' for origin in origins]
    names = (name for site in {o.parents[1] for o in origins} for name in os.listdir(site))
    return parts + sorted(name for name in names if re.search('|'.join(LIBRARIES), name))


_SOFTWARE = _describe_software()  # now, since an upgrade does not change the imported code


def find_entry(checkpoint: str | os.PathLike) -> Path | None:
    """Return the path of a checkpoint's entry, which may not exist; None unless it is a file."""
    if not os.path.isfile(path := os.path.expanduser(checkpoint)):
        return None
    # An entry records whether torch found a GPU, and machines may share a home directory.
    devices = [os.environ.get('CUDA_VISIBLE_DEVICES'), os.path.exists('/dev/nvidiactl')]
    description = json.dumps([compute_digest(path), devices, _SOFTWARE])
    key = hashlib.sha256(description.encode()).hexdigest()
    return get_cache_directory() / 'models' / f'{key}{SUFFIX}'


def read_entry(path: Path, device: str = 'cpu') -> CompiledModel | None:
    """Return the cached model, unless it is missing or corrupt, or `device` is not the CPU."""
    try:
        with np.load(path) as archive:  # which verifies checksums, and unpickles nothing
            settings = json.loads(archive['settings'].tobytes())
            is_cpu = device == 'cpu' or (device == 'auto' and not settings['has_accelerator'])
            if settings['key'] != path.stem or not is_cpu:
                return None
            arrays = {name: archive[name] for name in archive.files}
    except (OSError, EOFError, KeyError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(path)
    stored = settings['calibration'] | {
        name.removeprefix(CALIBRATION_PREFIX): array
        for name, array in arrays.items()
        if name.startswith(CALIBRATION_PREFIX)
    }
    return CompiledModel(
        settings['graph'],
        arrays['weights'],
        [Step(*step) for step in settings['steps']],
        settings['loader'],
        settings['classes'],
        Calibration.deserialize(stored) if stored else None,
    )


def write_entry(path: Path, model: CompiledModel, has_accelerator: bool) -> None:
    """Store a model and evict the least recently used ones, if the cache can be written."""
    stored = model.calibration.serialize() if model.calibration else {}
    array_names = {name for name, value in stored.items() if isinstance(value, np.ndarray)}
    settings = {
        'key': path.stem,
        'has_accelerator': has_accelerator,
        'graph': model.graph,
        'steps': model.steps,
        'loader': model.loader,
        'classes': model.classes,
        'calibration': {name: stored[name] for name in stored.keys() - array_names},
    }
    arrays = {CALIBRATION_PREFIX + name: stored[name] for name in array_names}
    arrays['settings'] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
    with suppress(OSError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_file(path, mode=0o600) as file:  # the model may be private
            np.savez(file, weights=model.weights, **arrays)
        total_bytes = 0
        for entry in sorted(path.parent.glob(f'*{SUFFIX}'), key=os.path.getmtime, reverse=True):
            total_bytes += entry.stat().st_size
            if total_bytes > MAX_CACHE_BYTES and entry != path:
                entry.unlink()
