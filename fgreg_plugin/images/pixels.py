"""Converts a Pillow image of any mode, bit depth and orientation to upright 8-bit pixels."""

from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..errors import DataError
from .headers import get_bit_depth, is_deep_color, strip_metadata
from .options import DEFAULT_OPTIONS, DecodingOptions

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _is_deep_gray(pil_image: Image.Image) -> bool:
    mode = pil_image.mode
    return mode.startswith('I;16') or (mode == 'I' and pil_image.format == 'PPM')


def has_deep_samples(pil_image: Image.Image) -> bool:
    """Return whether an image has unsigned samples of more than 8 bits."""
    return _is_deep_gray(pil_image) or is_deep_color(pil_image)


def read_deep_samples(pil_image: Any) -> np.ndarray:
    """Return the upright samples of an image that `has_deep_samples`: gray, RGB or RGBA."""
    if _is_deep_gray(pil_image):
        return np.asarray(_make_upright(pil_image))
    pil_image.fp.seek(0)
    stripped_content, exif = strip_metadata(pil_image.fp.read())
    # OpenCV applies a TIFF's orientation, but not a PNG's.
    samples = cv2.imdecode(np.frombuffer(stripped_content, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise DataError('The 16-bit pixels are damaged.')
    channels = [Image.fromarray(channel) for channel in cv2.split(samples)]
    for channel in channels:
        channel.info['exif'] = exif or pil_image.info.get('exif', b'')
    rgba_channels = channels[2::-1] + channels[3:]
    return np.dstack([np.asarray(_make_upright(channel)) for channel in rgba_channels])


def _make_upright(pil_image: Image.Image) -> Image.Image:
    pil_image.load()  # which already applies a TIFF's orientation
    transpose = get_transpose(pil_image)
    return pil_image if transpose is None else pil_image.transpose(transpose)


def convert_to_8_bits(pil_image: Image.Image, value_range: tuple[int, int] | None) -> Image.Image:
    """Return an upright image of at most 8 bits a sample, with its transparency."""
    if value_range and has_deep_samples(pil_image):
        samples = read_deep_samples(pil_image)
        pixels = (
            np.interp(np.arange(2**16), value_range, (0, 255)).round().astype(np.uint8)[samples]
        )
        if samples.shape[2:] == (4,):
            pixels[..., 3] = samples[..., 3] >> 8  # alpha spans the bit depth
        return Image.fromarray(pixels)
    # Pillow reduces deep color to 8 bits as it reads, but would clip deep grayscale to white.
    if _is_deep_gray(pil_image):
        shift = get_bit_depth(pil_image) - 8
        return Image.fromarray((read_deep_samples(pil_image) >> shift).astype(np.uint8))
    if pil_image.mode in ('I', 'F'):
        raise DataError('Signed, 32-bit and floating-point pixels have no fixed white level.')
    return _make_upright(pil_image)


def convert_to_rgb(
    pil_image: Image.Image, options: DecodingOptions = DEFAULT_OPTIONS
) -> np.ndarray:
    """Return the upright RGB pixels of `pil_image` as a new uint8 array of shape (H, W, 3)."""
    pil_image = convert_to_8_bits(pil_image, options.value_range)
    if pil_image.has_transparency_data:
        background = Image.new('RGBA', pil_image.size, options.background)
        pil_image = Image.alpha_composite(background, pil_image.convert('RGBA'))
    return np.array(pil_image if pil_image.mode == 'RGB' else pil_image.convert('RGB'))


def get_transpose(pil_image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` serializes all tags again, and fails on any mistyped one.
    with suppress(Exception):
        return _TRANSPOSE_BY_ORIENTATION[pil_image.getexif()[ExifTags.Base.Orientation]]
    return None
