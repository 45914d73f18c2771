"""The restricted loader, which reads checkpoints from every source without running their code."""

import io
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler
from mmengine.runner import checkpoint as mmengine_checkpoint
from torch._weights_only_unpickler import Unpickler

from ..errors import CheckpointError
from .checkpoint_saving import restore_log_history

_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
# MMEngine pickles these functions as `getattr(owner, name)`.
_PICKLED_METHODS = {
    HistoryBuffer: ('min', 'max', 'current', 'mean'),
    OneCycleParamScheduler: ('_annealing_cos', '_annealing_linear'),
}


def _get_allowed_method(owner: Any, name: str) -> Any:
    if not isinstance(owner, type) or name not in _PICKLED_METHODS.get(owner, ()):
        raise pickle.UnpicklingError(f'GLOBAL getattr({name!r}) is not allowed')
    return getattr(owner, name)


_NUMPY_CONSTRUCTORS: Any = (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0])
_SAFE_GLOBALS: list = [
    *(*_PICKLED_METHODS, ConfigDict, slice, np.ndarray, np.dtype),
    *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdU'},
    (_get_allowed_method, 'builtins.getattr'),
    *(
        (constructor, f'numpy.{core}.multiarray.{constructor.__name__}')
        for constructor in _NUMPY_CONSTRUCTORS
        for core in ('core', '_core')  # as written by numpy 1 and numpy 2
    ),
]


def _convert_legacy_format(file: Any) -> BinaryIO:
    """Convert the format from before torch 1.6, which `weights_only` rejects, to the zip format.

    It consists of three header pickles, the object, its storage keys, and each storage's data.
    """
    storages: dict[str, torch.Tensor] = {}
    buffers: dict[str, np.ndarray] = {}
    unallocated_bytes = file.seek(0, os.SEEK_END)

    def get_storage(persistent_id: tuple) -> Any:
        nonlocal unallocated_bytes
        _, storage_type, key, _, element_count, view = persistent_id
        if key not in storages:
            unallocated_bytes -= element_count * storage_type.dtype.itemsize
            if unallocated_bytes < 0 or view is not None:
                raise pickle.UnpicklingError(f'storage {key} exceeds the file or is a view')
            storages[key] = torch.zeros(element_count, dtype=storage_type.dtype)
            # Sharing it with numpy also prevents an oversized tensor from resizing the storage.
            buffers[key] = storages[key].view(torch.uint8).numpy()
        return storages[key]._typed_storage()

    def read_pickle() -> Any:
        unpickler: Any = Unpickler(file, encoding='utf-8')
        unpickler.persistent_load = get_storage
        return unpickler.load()

    file.seek(0)
    *_, checkpoint, keys = [read_pickle() for _ in range(5)]
    for key in keys:
        element_count = int.from_bytes(file.read(8), 'little')
        if element_count != len(storages[key]) or file.readinto(buffers[key]) != len(buffers[key]):
            raise EOFError(f'storage {key} is truncated')
    torch.save(checkpoint, converted := io.BytesIO())  # so that `map_location` applies as usual
    converted.seek(0)
    return converted


def _load_weights_only(file: BinaryIO, map_location: Any) -> Any:
    if file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER:
        file = _convert_legacy_format(file)
    elif map_location != 'meta':  # which is requested to avoid reading the weights
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch writes checksums, unless disabled, but never verifies them
                    archive.read(entry)
    file.seek(0)
    return torch.load(file, map_location=map_location, weights_only=True)


def load_restricted(source: str | BinaryIO, map_location: Any = None, **_: Any) -> Any:
    """Load a path or buffer like `torch.load`, allowing only tensors and MMEngine's own state."""
    name = source if isinstance(source, str) else 'The checkpoint'
    # Leaving `safe_globals` removes its entries, which must not include the user's own.
    user_globals = torch.serialization.get_safe_globals()
    with (
        open(source, 'rb') if isinstance(source, str) else source as file,
        torch.serialization.safe_globals([g for g in _SAFE_GLOBALS if g not in user_globals]),
    ):
        try:
            if name.endswith('.safetensors'):
                return torch.load(name, map_location=map_location, weights_only=True)
            checkpoint = _load_weights_only(file, map_location)
            if isinstance(checkpoint, dict):
                restore_log_history(checkpoint)
                if isinstance(checkpoint.get('meta'), dict):
                    checkpoint['meta'].pop('config', None)  # `Runner.resume` would execute it
            return checkpoint
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a damaged pickle raises many types
            if match := re.search(r'GLOBAL (\S+)', str(error)):
                raise CheckpointError(
                    f'{name} was not loaded: it refers to {match[1]}, which could run code. If you '
                    'trust the file, allow that object with torch.serialization.add_safe_globals.'
                ) from error
            raise CheckpointError(f'{name} is damaged or is not a checkpoint.') from error


def _load_url(url: str, model_dir: str | None, map_location: Any, progress: bool) -> Any:
    path = Path(model_dir or f'{torch.hub.get_dir()}/checkpoints', Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), progress=progress)
        except OSError as error:
            raise CheckpointError(f'{url} could not be downloaded: {error}') from error
    return load_restricted(str(path), map_location)


class _RestrictedTorch:
    """The `torch` module, with `load_restricted` as its `load`."""

    def __getattr__(self, name: str) -> Any:
        return load_restricted if name == 'load' else getattr(torch, name)


# Every scheme of MMEngine's `CheckpointLoader` ends in one of these functions.
mmengine_checkpoint.load_url = _load_url
if hasattr(mmengine_checkpoint, '_safe_torch_load'):  # the fork's, which retries without limits
    mmengine_checkpoint._safe_torch_load = load_restricted
else:
    mmengine_checkpoint.torch = _RestrictedTorch()
