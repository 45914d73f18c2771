"""Chooses once for a whole dataset how its images become 8-bit RGB pixels."""

import io
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..images.decoding import read_bytes
from ..images.headers import JPEG_SIGNATURE, open_image, read_header
from ..images.image_files import THREADS
from ..images.options import WHITE
from ..images.pixels import convert_to_8_bits, has_deep_samples, read_deep_samples

DEFAULT_MIN_SIDE = 1024
MAX_SAMPLE_COUNT = 256  # of the deep images, and of those with transparency
# The fractions that the value range may clip: hot or dead pixels, and stray files of another depth.
OUTLIER_PIXEL_FRACTION = 1e-4
OUTLIER_IMAGE_FRACTION = 0.01
BACKGROUNDS = (WHITE, (128, 128, 128), (0, 0, 0), (255, 0, 255))  # in order of preference
MIN_CONTRAST = 32  # of 255, in any one channel


def choose_load_transform(paths: Sequence[str], min_side: int = DEFAULT_MIN_SIDE) -> dict:
    """Return the config of the `LoadImageFromFile` transform that suits these images.

    It has a `value_range` if some have more than 8 bits, and a `background` if white would hide
    the content of some transparent ones. Only a sample of those is decoded. Unreadable files are
    ignored.

    Args:
        paths: The training images.
        min_side: An image is halved while its shorter side keeps at least this many pixels.
    """
    config: dict[str, Any] = {'type': 'LoadImageFromFile', 'min_side': min_side}
    deep_paths, transparent_paths = [], []
    for path in paths:
        if pil_image := _read_header_unless_jpeg(path):
            deep_paths += [path] if has_deep_samples(pil_image) else []
            transparent_paths += [path] if pil_image.has_transparency_data else []
    if extremes := _measure_sample(_measure_extremes, deep_paths):
        config['value_range'] = _choose_value_range(np.array(extremes))
    measure = partial(_mark_hiding_backgrounds, value_range=config.get('value_range'))
    if marks := _measure_sample(measure, transparent_paths):
        background = BACKGROUNDS[np.sum(marks, axis=0).argmin()]
        config |= {} if background == WHITE else {'background': background}
    return config


def _read_header_unless_jpeg(path: str) -> Image.Image | None:
    with suppress(Exception), open(os.path.expanduser(path), 'rb') as file:
        if not file.peek().startswith(JPEG_SIGNATURE):
            with suppress(Exception):
                return read_header(file)
            file.seek(0)
            return read_header(io.BytesIO(open_image(file.read())[1]))
    return None


def _measure_sample(measure: Callable[[Image.Image], Any], paths: list[str]) -> list:
    """Return `measure` of evenly spaced images, without the unreadable ones."""

    def measure_file(path: str) -> Any:
        with suppress(Exception):  # Pillow's readers raise many types on damaged data
            return measure(open_image(read_bytes(path))[0])
        return None

    sample = paths[:: math.ceil(len(paths) / MAX_SAMPLE_COUNT) or 1]
    with ThreadPoolExecutor(THREADS) as pool:
        return [result for result in pool.map(measure_file, sample) if result is not None]


def _measure_extremes(pil_image: Image.Image) -> np.ndarray:
    samples = np.atleast_3d(read_deep_samples(pil_image))[..., :3]
    fractions = OUTLIER_PIXEL_FRACTION, 1 - OUTLIER_PIXEL_FRACTION
    return np.quantile(samples, fractions, method='nearest')


def _choose_value_range(extremes: np.ndarray) -> tuple[int, int]:
    """Return the range of the fewest bits that hold the data, given each image's (low, high)."""
    low = int(np.quantile(extremes[:, 0], OUTLIER_IMAGE_FRACTION, method='lower'))
    high = int(np.quantile(extremes[:, 1], 1 - OUTLIER_IMAGE_FRACTION, method='higher'))
    maximum = 2 ** max(high.bit_length(), 8) - 1
    if maximum == 255 or high - low >= maximum / 4:
        return 0, maximum
    # A narrow band on a large offset, as from a thermal camera, would keep few of the 256 levels.
    margin = (high - low) // 4 + 1
    return max(low - margin, 0), min(high + margin, 2**16 - 1)


def _mark_hiding_backgrounds(
    pil_image: Image.Image, value_range: tuple[int, int] | None
) -> list[bool]:
    """Return for each of `BACKGROUNDS` whether most of the content's outline has its color."""
    pixels = np.asarray(convert_to_8_bits(pil_image, value_range).convert('RGBA'))
    alpha = pixels[..., 3]
    outline = pixels[(alpha > 0) & (cv2.erode(alpha, np.ones((3, 3), np.uint8)) < 255)]
    colors, weights = outline[:, :3].astype(np.int16), outline[:, 3]
    return [
        2 * weights[np.abs(colors - background).max(1) < MIN_CONTRAST].sum() > weights.sum()
        for background in np.array(BACKGROUNDS, np.int16)
    ]
