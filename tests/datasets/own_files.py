"""Writes image files in the layouts that users bring."""

import zlib

import numpy as np
from PIL import Image


def add_images(root, *names):
    """Write a noise image at each path, seeded by the path."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).save(root / name)
    return root


def add_classes(root, **counts):
    """Write a class directory for each keyword, with that many images."""
    names = (f'{label}/{index}.png' for label, count in counts.items() for index in range(count))
    return add_images(root, *names)
