"""The image decoder shared by training, testing and prediction, so that all get the same pixels."""

import os
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from ..errors import DataError, MissingFileError, get_first_line
from .headers import FORMATS, get_pixel_limit, is_oversized, open_image
from .options import DEFAULT_OPTIONS, DecodingOptions
from .pixels import convert_to_rgb, get_transpose

OVERSIZED_FACTOR = 4  # divides the sides of an image above MAX_PIXELS
_JPEG_FLAGS_BY_FACTOR = {
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
# HEIF and progressive JPEG need buffers of the full size, so oversized files decode one at a time.
_full_size_lock = threading.Lock()


def read_image(
    path: str | PathLike, loader: Mapping[str, Any] | None = None, *, min_side: int | None = None
) -> np.ndarray:
    """Read an image file as upright RGB pixels: uint8, of shape (H, W, 3). Thread-safe.

    The content determines the format. An unreadable file raises a `DataError` that names it.
    `loader` and `min_side` are those of `decode_image`.
    """
    pixels = decode_image(path, loader, min_side=min_side)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def decode_image(
    source: str | PathLike | bytes | bytearray | memoryview | Image.Image,
    loader: Mapping[str, Any] | None = None,
    *,
    min_side: int | None = None,
) -> np.ndarray:
    """Return the BGR pixels of a path, an encoded image or a Pillow image. Thread-safe.

    Args:
        source: The image.
        loader: The config of a pipeline's `LoadImageFromFile`, whose `DecodingOptions` apply.
        min_side: Replaces the loader's. A JPEG is decoded at the reduced scale, which is faster.
    """
    options = DecodingOptions.from_config(
        {**(loader or {}), **({'min_side': min_side} if min_side else {})}
    )
    if isinstance(source, Image.Image):
        pixels = cv2.cvtColor(convert_to_rgb(source, options), cv2.COLOR_RGB2BGR)
        return _reduce_pixels(pixels, options.min_side)
    if isinstance(source, str | PathLike):
        return decode_bgr(read_bytes(source), os.fspath(source), options=options)
    return decode_bgr(bytes(source), 'The encoded image', options=options)


def read_bytes(path: str | PathLike) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        error_type = MissingFileError if isinstance(error, FileNotFoundError) else DataError
        raise error_type(f'{path} cannot be read: {error.strerror}.') from error


def decode_bgr(
    content: bytes,
    name: str,
    jpeg_flags: int = cv2.IMREAD_COLOR,
    options: DecodingOptions = DEFAULT_OPTIONS,
) -> np.ndarray:
    """Decode an encoded image as `read_image` does, but to BGR. Errors refer to it as `name`."""
    if not content:
        raise DataError(f'{name} is empty.')
    try:
        return _decode(*open_image(content), jpeg_flags, options)
    except Image.DecompressionBombError as error:
        limit = get_pixel_limit(content)
        raise DataError(f'{name} has more than {limit:,} pixels. Scale it down.') from error
    except UnidentifiedImageError as error:
        raise DataError(f'{name} is damaged, or is not {", ".join(FORMATS)}.') from error
    except Exception as error:  # Pillow's readers raise many types on damaged data
        raise DataError(
            f'{name} cannot be decoded: {get_first_line(error).rstrip(".")}.'
        ) from error


def _get_halving_factor(size: tuple[int, ...], min_side: int | None) -> int:
    """Return the largest power of two that leaves the shorter side at least `min_side`."""
    return 1 << max((min(size) // min_side).bit_length() - 1, 0) if min_side else 1


def _reduce_pixels(pixels: np.ndarray, min_side: int | None) -> np.ndarray:
    factor = _get_halving_factor(pixels.shape[:2], min_side)
    return pixels if factor == 1 else np.array(Image.fromarray(pixels).reduce(factor))


def _decode(
    pil_image: Image.Image, content: bytes, jpeg_flags: int, options: DecodingOptions
) -> np.ndarray:
    needs_reduction = is_oversized(pil_image)
    factor = _get_halving_factor(pil_image.size, options.min_side)
    factor = max(factor, OVERSIZED_FACTOR) if needs_reduction else factor
    is_jpeg = pil_image.format == 'JPEG'
    has_full_buffer = not is_jpeg or pil_image.info.get('progressive')
    with _full_size_lock if needs_reduction and has_full_buffer else nullcontext():
        pixels = None
        if is_jpeg:
            pixels = _decode_jpeg(pil_image, content, min(factor, 8), jpeg_flags)
        elif needs_reduction:
            pil_image = pil_image.reduce(factor)
        if pixels is None:
            pixels = convert_to_rgb(pil_image, options)
            cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, pixels)
    return _reduce_pixels(pixels, options.min_side)


def _decode_jpeg(pil_image: Image.Image, content: bytes, factor: int, flags: int) -> Any:
    """Return BGR pixels from OpenCV, or else None, with `pil_image` set to the same scale."""
    # OpenCV gives Pillow's pixels a fifth faster, but may pad a file that lacks the end marker.
    is_complete = content.endswith(b'\xff\xd9')
    if is_complete and pil_image.mode != 'CMYK' and get_transpose(pil_image) is None:
        flags = max(flags, _JPEG_FLAGS_BY_FACTOR.get(factor, 0)) | cv2.IMREAD_IGNORE_ORIENTATION
        if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is not None:
            return pixels
    pil_image.draft(None, (pil_image.width // factor, pil_image.height // factor))
    return None
