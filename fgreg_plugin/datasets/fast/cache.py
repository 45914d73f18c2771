"""The cache on disk: images after a pipeline's deterministic prefix, and arrays such as tokens."""

import hashlib
import inspect
import math
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import PIL
from filelock import FileLock
from mmengine.dataset import BaseDataset, Compose
from mmengine.dist import is_main_process
from mmengine.logging import MMLogger
from mmpretrain.registry import TRANSFORMS
from tqdm import tqdm

from ...files import atomic_file, get_cache_directory
from ...images import decoding
from ...images.image_files import THREADS

DETERMINISTIC_TRANSFORMS = ('Resize', 'ResizeEdge', 'CenterCrop', 'EfficientNetCenterCrop', 'Pad')
SIZE_SAMPLE_COUNT = 32
GB = 10**9
IMAGES_SUFFIX, ARRAY_SUFFIX = '.fgreg-images', '.fgreg-array'
# FGREG_CACHE_DIR may hold other files too, which are never counted or deleted.
_ENTRY_NAME = re.compile(r'\w+\.fgreg-(images|array)')
_PARTIAL_NAME = re.compile(rf'\.{_ENTRY_NAME.pattern}\.\d+\.partial')
_MODEL_NAME = re.compile(r'\.?\w+\.fgreg-model(\.\d+\.partial)?')  # in models/, for prediction
LOCK_NAME = 'fgreg.lock'
SHAPE_BYTES = 3 * 8


class NotCacheableError(Exception):
    """The data cannot be cached. The message gives the reason."""


_mapped_paths: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()
_logged_paths: WeakKeyDictionary[MMLogger, Path] = WeakKeyDictionary()


def _map_file(path: Path) -> np.ndarray:
    """Map a file as read-only bytes. It is exempt from eviction while any view of them exists."""
    with path.open('rb') as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mapped_paths[mapping] = path
    return np.frombuffer(mapping, np.uint8)


def _get_stored_shape(image: np.ndarray) -> tuple[int, ...]:
    return (*image.shape, 0)[:3]  # 0 channels mark a two-dimensional grayscale image


class PackedImages:
    """Images of any size in one flat byte array, in memory or memory-mapped.

    A file holds all pixels, then each image's height, width and channels as little-endian int64.
    """

    def __init__(self, pixels: np.ndarray, shapes: np.ndarray, path: Path | None = None) -> None:
        self.pixels, self.shapes, self.path = pixels, shapes, path
        self._offsets = np.concatenate([[0], shapes.clip(min=1).prod(1).cumsum()])
        if self._offsets[-1] != len(pixels):
            raise ValueError(f'shapes describe {self._offsets[-1]} bytes, got {len(pixels)}.')

    @classmethod
    def from_arrays(cls, images: Sequence[np.ndarray]) -> Self:
        pixels = np.concatenate([image.ravel() for image in images])
        return cls(pixels, np.array([_get_stored_shape(image) for image in images]))

    @classmethod
    def from_file(cls, path: Path, image_count: int) -> Self:
        pixels, shapes = np.split(_map_file(path), [-image_count * SHAPE_BYTES])
        return cls(pixels, shapes.view('<i8').reshape(image_count, 3), path)

    @staticmethod
    def serialize(images: Iterable[np.ndarray]) -> Iterator[bytes]:
        shapes = []
        for image in images:
            yield image.tobytes()
            shapes.append(_get_stored_shape(image))
        yield np.array(shapes, '<i8').tobytes()

    def __reduce__(self) -> Any:
        """Pickle the path, so that a spawned worker maps the file instead of copying it."""
        if self.path is None:
            return PackedImages, (self.pixels, self.shapes)
        return PackedImages.from_file, (self.path, len(self.shapes))

    def __getitem__(self, index: int) -> np.ndarray:
        height, width, channels = self.shapes[index]
        pixels = self.pixels[self._offsets[index] : self._offsets[index + 1]]
        return pixels.reshape((height, width, channels) if channels else (height, width)).copy()

    def get_stacked_view(self) -> np.ndarray:
        """Return a view of shape (N, H, W, C). All images must have the same shape."""
        return self.pixels.reshape(len(self.shapes), *self.shapes[0].clip(min=1))


def _list_files(directory: Path, pattern: re.Pattern) -> list[Path]:
    return [path for path in directory.glob('*') if pattern.fullmatch(path.name) and path.is_file()]


class ClearedCache(NamedTuple):
    """The cache directory, and the number and total size of the files deleted from it."""

    path: Path
    file_count: int
    byte_count: int


def clear_cache() -> ClearedCache:
    """Delete the cached images, features and compiled models, and no other file.

    The directory is `$FGREG_CACHE_DIR`, by default `~/.cache/fgreg`. The call waits for a run that
    is writing there. Checkpoints and pretrained weights are stored elsewhere.
    """
    directory = get_cache_directory()
    if not directory.is_dir():
        return ClearedCache(directory, 0, 0)
    with FileLock(directory / LOCK_NAME):
        paths = _list_files(directory, _ENTRY_NAME) + _list_files(directory, _PARTIAL_NAME)
        paths += _list_files(directory / 'models', _MODEL_NAME)
        byte_count = sum(path.stat().st_size for path in paths)
        for path in paths:
            path.unlink()
    return ClearedCache(directory, len(paths), byte_count)


class CacheDirectory:
    """The cache that a user's runs share, with atomic writes and least-recently-used eviction."""

    def __init__(self, limit_gb: float) -> None:
        self.path, self._limit_bytes = get_cache_directory(), limit_gb * GB

    def fetch_images(
        self, key: str, image_count: int, estimated_bytes: float, decoded: Iterable[np.ndarray]
    ) -> PackedImages:
        """Return the images stored under `key`. `decoded` is consumed only on a cache miss."""
        return self._fetch(
            key + IMAGES_SUFFIX,
            lambda path: PackedImages.from_file(path, image_count),
            estimated_bytes,
            PackedImages.serialize(decoded),
        )

    def fetch_array(
        self, key: str, shape: tuple[int, ...], dtype: Any, chunks: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Return the read-only, memory-mapped array stored under `key`, which is any string.

        `chunks` concatenate along axis 0 to `shape`. They are consumed only on a cache miss, under
        the directory's lock, so producing them must not use the cache.
        """
        dtype = np.dtype(dtype)
        digest = hashlib.sha256(ascii((key, [*map(int, shape)], dtype.str)).encode()).hexdigest()
        return self._fetch(
            digest[:32] + ARRAY_SUFFIX,
            lambda path: _map_file(path).view(dtype).reshape(shape),
            math.prod(shape) * dtype.itemsize,
            (np.asarray(chunk, dtype).tobytes() for chunk in chunks),
        )

    def _fetch[T](
        self, name: str, read: Callable[[Path], T], estimated_bytes: float, chunks: Iterable[bytes]
    ) -> T:
        path = self.path / name
        try:
            if (entry := self._read_entry(path, read)) is None:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the data may be private
                # One writer at a time: the others wait for its file, and any partial file is stale.
                with FileLock(self.path / LOCK_NAME):
                    if (entry := self._read_entry(path, read)) is None:
                        for partial_path in _list_files(self.path, _PARTIAL_NAME):
                            partial_path.unlink()
                        with atomic_file(path, mode=0o600) as file:
                            file.writelines(self._reserve_space(estimated_bytes, chunks))
                        entry = read(path)
        except OSError as error:
            raise NotCacheableError(f'{self.path} cannot be written ({error})') from error
        self._log_location()
        return entry

    @staticmethod
    def _read_entry[T](path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            entry = read(path)
        except (FileNotFoundError, ValueError):  # a corrupt file is rewritten
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    def _log_location(self) -> None:
        """Name the directory once in each run's log, since the data outlives the dataset there."""
        logger = MMLogger.get_current_instance()
        if _logged_paths.get(logger) != self.path:
            _logged_paths[logger] = self.path
            logger.info(f'The data is cached in {self.path}; "fgreg clear-cache" deletes it.')

    def _reserve_space(self, estimate: float, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `chunks`, and evict the least recently used files as their size requires."""
        sizes = {path: path.stat().st_size for path in _list_files(self.path, _ENTRY_NAME)}
        evictable = sorted(sizes.keys() - set(_mapped_paths.values()), key=os.path.getmtime)
        used_bytes, new_bytes = sum(sizes.values()), 0
        # The cache leaves as much of the disk free as it takes, so that checkpoints still fit.
        limit = min(self._limit_bytes, (shutil.disk_usage(self.path).free + used_bytes) / 2)
        available = limit - used_bytes + sum(sizes[path] for path in evictable)
        for chunk in chain([b''], chunks):  # checks the estimate before any chunk is computed
            new_bytes += len(chunk)
            if (required := max(new_bytes, estimate)) > available:
                raise NotCacheableError(
                    f'they need {required / GB:.3g} GB, and fast.cache_gb and the free space in '
                    f'{self.path} leave {max(available, 0) / GB:.3g}'
                )
            while used_bytes + new_bytes > limit:
                used_bytes -= sizes[evictable[0]]
                evictable.pop(0).unlink()
            yield chunk


def get_deterministic_prefix(transforms: Sequence[Any]) -> list[Any]:
    """Return the leading deterministic transforms. `is_deterministic = True` is not inherited."""
    known = [TRANSFORMS.get(name) for name in DETERMINISTIC_TRANSFORMS]
    return list(
        takewhile(lambda t: type(t) in known or vars(type(t)).get('is_deterministic'), transforms)
    )


def _get_uint8_image(results: dict | None) -> np.ndarray:
    image = (results or {}).get('img')
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.ndim not in (2, 3):
        raise NotCacheableError('the pipeline does not start with 8-bit images')
    return image


def compute_transform_key(transforms: Sequence[Any]) -> str:
    """Hash the transforms' settings and source, and the decoders."""
    digest = hashlib.sha256(f'{cv2.__version__} {PIL.__version__}'.encode())
    for path in sorted(Path(decoding.__file__).parent.glob('*.py')):
        digest.update(path.read_bytes())
    for transform in transforms:
        if getattr(transform, 'backend_args', None) or getattr(transform, 'file_client_args', None):
            raise NotCacheableError('they are not local files')
        if getattr(transform, 'ignore_empty', False):
            raise NotCacheableError('ignore_empty=True may skip some')
        digest.update(f'{type(transform)} {vars(transform)}'.encode())
        digest.update(Path(inspect.getfile(type(transform))).read_bytes())
    return digest.hexdigest()


def compute_cache_key(dataset: BaseDataset, transforms: Sequence[Any]) -> str:
    """Hash every image's identity, and the transforms."""
    digest = hashlib.sha256(compute_transform_key(transforms).encode())
    for info in map(dataset.get_data_info, range(len(dataset))):
        del info['sample_idx']
        if 'img' in info:
            digest.update(_get_uint8_image(info).tobytes())
            info['img'] = info['img'].shape
        elif '://' in str(info.get('img_path', '://')):
            raise NotCacheableError('they are not local files')
        else:
            # The ctime changes even where a copy or an archive restores the old mtime.
            stat = os.stat(info['img_path'])
            digest.update(f'{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}'.encode())
            info['img_path'] = os.path.abspath(info['img_path'])
        digest.update(repr(info).encode())
    return digest.hexdigest()[:32]


def load_cached_images(
    dataset: BaseDataset, transforms: Sequence[Any], limit_gb: float
) -> PackedImages:
    """Return every image of `dataset` after `transforms`, or raise `NotCacheableError`."""
    image_count, pipeline = len(dataset), Compose(transforms)

    def decode_image(index: int) -> np.ndarray:
        return _get_uint8_image(pipeline(dataset.get_data_info(index)))

    def decode_images() -> Iterator[np.ndarray]:
        disable = None if is_main_process() else True
        bar = tqdm(desc='Caching images', total=image_count, leave=False, disable=disable)
        with ThreadPoolExecutor(THREADS) as pool, bar:
            for indices in batched(range(image_count), 4 * THREADS):  # bounds the memory in use
                yield from pool.map(decode_image, indices)
                bar.update(len(indices))

    # Estimated before the key, which stats every file, so that ImageNet is rejected at once.
    sample = np.unique(np.linspace(0, image_count - 1, SIZE_SAMPLE_COUNT, dtype=int)).tolist()
    with ThreadPoolExecutor(THREADS) as pool:
        estimate = image_count * fmean(pool.map(lambda index: decode_image(index).nbytes, sample))
    if estimate > limit_gb * GB:
        raise NotCacheableError(f'they need {estimate / GB:.3g} GB; fast.cache_gb is {limit_gb:g}')
    if not transforms:  # the dataset holds decoded images already
        return PackedImages.from_arrays([decode_image(index) for index in range(image_count)])
    key = compute_cache_key(dataset, transforms)
    return CacheDirectory(limit_gb).fetch_images(key, image_count, estimate, decode_images())
