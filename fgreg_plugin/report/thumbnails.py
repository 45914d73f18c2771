"""Encodes images for embedding in a page."""

import base64
import io
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from PIL import Image

from ..errors import DataError
from ..images.decoding import read_image
from ..images.image_files import THREADS

THUMBNAIL_SIZE = 224


def encode_data_url(pil_image: Image.Image, quality: int = 80) -> str:
    """Return an image as a JPEG in a data URL, without metadata such as its location."""
    pil_image.save(buffer := io.BytesIO(), 'JPEG', quality=quality, optimize=True)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'


def _encode_thumbnail(file: str, loader: Mapping | None) -> str | None:
    try:
        pil_image = Image.fromarray(read_image(file, loader, min_side=THUMBNAIL_SIZE))
    except DataError:
        return None
    pil_image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    return encode_data_url(pil_image, quality=70)


def encode_thumbnails(files: Iterable[str | None], loader: Mapping | None = None) -> dict[str, str]:
    """Map each readable file to the data URL of its thumbnail.

    `loader` is the first transform of the model's pipeline, so that the page shows its pixels.
    """
    unique_files = [*{file for file in files if file}]
    with ThreadPoolExecutor(THREADS) as pool:
        urls = pool.map(partial(_encode_thumbnail, loader=loader), unique_files)
        return {file: url for file, url in zip(unique_files, urls) if url}
