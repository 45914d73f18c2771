"""Identifies images by content, so that a test never counts one that the model trained on."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from ..errors import DataError, UsageError
from ..images.decoding import decode_bgr, read_bytes
from ..images.image_files import THREADS
from .common import parse_split_name

USE_ALL_IMAGES = '`cfg_options` test_dataloader.dataset.split=all'
FILES_PER_TASK = 32
MIN_REDUCED_BYTES = 50_000  # a smaller JPEG has too few pixels to hash at an eighth of its size
MAX_HASH_DISTANCE = 8  # of 64 bits; resizing and re-encoding change fewer


class ImageId(NamedTuple):
    """The digest of an image's name, that of its bytes, and its difference hash ('' if unknown)."""

    name_digest: str
    digest: str
    perceptual_hash: str


def compute_name_digest(name: str) -> str:
    """Hash 'DIRECTORY/STEM', which survives a move into a split directory or another format."""
    *directories, stem = os.path.splitext(name)[0].split('/')
    parts = [*[part for part in directories if not parse_split_name(part)][-1:], stem]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _hash_image(path: str) -> tuple[str, str] | str:
    try:
        content = read_bytes(path)
        is_large = len(content) > MIN_REDUCED_BYTES
        pixels = decode_bgr(content, path, cv2.IMREAD_REDUCED_COLOR_8 if is_large else 1)
    except UsageError as error:
        return str(error)
    gray = cv2.resize(pixels, (9, 8), interpolation=cv2.INTER_AREA).sum(2, dtype=int)
    return hashlib.sha256(content).hexdigest()[:16], np.packbits(np.diff(gray) > 0).tobytes().hex()


def hash_images(paths: Sequence[str]) -> list[tuple[str, str] | str]:
    """Decode each file, and return its digest and perceptual hash, or else the error message."""
    results: list = []
    with (
        ThreadPoolExecutor(THREADS) as pool,
        tqdm(desc='Checking images', total=len(paths), disable=None, leave=False, delay=1) as bar,
    ):
        for hashes in pool.map(lambda t: [*map(_hash_image, t)], batched(paths, FILES_PER_TASK)):
            results += hashes
            bar.update(len(hashes))
    return results


def _is_similar(first_hash: str, second_hash: str) -> bool:
    first, second = int(first_hash or '0', 16), int(second_hash or '0', 16)  # 0: flat, or unknown
    return bool(first and second) and (first ^ second).bit_count() <= MAX_HASH_DISTANCE


class DataRecord(NamedTuple):
    """The images that a model has trained on, and the digests of those that its run held out."""

    trained: frozenset[ImageId] = frozenset()
    held_out: frozenset[str] = frozenset()

    def merge(self, other: 'DataRecord') -> 'DataRecord':
        return DataRecord(self.trained | other.trained, self.held_out | other.held_out)

    def mark_trained(self, images: Sequence[ImageId], *, strict: bool = False) -> list[bool]:
        """Return for each image whether it is a training image, or an edited version of one.

        An image is suspect if it has the name of a training image whose bytes are absent. Unrelated
        images can look alike, so all suspects count as edits or none does: all if the training
        images are otherwise mostly unchanged, or if most suspects look like their namesakes.
        With `strict`, suspects that a record of format version 1 cannot judge are an error.
        """
        digests = {image.digest for image in self.trained}
        present, known = digests & {image.digest for image in images}, digests | self.held_out
        hashes_by_name: dict[str, list[str]] = defaultdict(list)
        for name_digest, digest, perceptual_hash in self.trained:
            hashes_by_name[name_digest] += [] if digest in present else [perceptual_hash]
        suspects = {i for i in images if i.digest not in known and hashes_by_name[i.name_digest]}
        similar_count = sum(
            any(_is_similar(i.perceptual_hash, other) for other in hashes_by_name[i.name_digest])
            for i in suspects
        )
        unchanged = {image[:2] for image in images} & {image[:2] for image in self.trained}
        are_edits = 2 * len(unchanged) > len(digests) or 2 * similar_count > len(suspects)
        if strict and not are_edits and any('' in hashes_by_name[i.name_digest] for i in suspects):
            raise DataError(
                f'{len(suspects)} images have the names of training images but other content, and '
                'this older checkpoint cannot tell whether they are edited copies. Rename them, or '
                f'set {USE_ALL_IMAGES}.'
            )
        return [image.digest in digests or (are_edits and image in suspects) for image in images]

    def serialize(self) -> dict[str, str]:
        """Return the stored form. Two strings unpickle far faster than a list for each image."""
        trained = ' '.join(sorted(':'.join(image) for image in self.trained))
        return {'trained': trained, 'held_out': ' '.join(sorted(self.held_out))}

    @classmethod
    def deserialize(cls, stored: dict[str, str]) -> 'DataRecord':
        trained: Iterable[ImageId] = (ImageId(*t.split(':')) for t in stored['trained'].split())
        return cls(frozenset(trained), frozenset(stored['held_out'].split()))
