"""A test pipeline's resizing and cropping as plain data, which needs no MM library to run."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

CV2_FILTERS = {'bilinear': cv2.INTER_LINEAR, 'bicubic': cv2.INTER_CUBIC, 'area': cv2.INTER_AREA}
PILLOW_FILTERS = {'bilinear': Image.Resampling.BILINEAR, 'bicubic': Image.Resampling.BICUBIC}
FILTERS: dict[str, dict[str, Any]] = {'cv2': CV2_FILTERS, 'pillow': PILLOW_FILTERS}


class Step(NamedTuple):
    """One operation on an image.

    Attributes:
        operation: 'gray' converts the colors. 'resize' gives `size`. 'resize_edge' gives the
            shorter side `size[0]` pixels. 'crop' cuts `size` from the center, and 'crop_fraction'
            a square of `fraction` of the shorter side.
        size: (height, width).
        backend: With `interpolation`, the key in `FILTERS` of a resizing step.
    """

    operation: Literal['gray', 'resize', 'resize_edge', 'crop', 'crop_fraction']
    size: Sequence[int] = ()
    backend: str = 'cv2'
    interpolation: str = 'bilinear'
    fraction: float = 1.0


def _resize_image(image: np.ndarray, step: Step) -> np.ndarray:
    size = step.size
    if step.operation == 'resize_edge':
        size = [size[0] * side // min(image.shape[:2]) for side in image.shape[:2]]
    resampling = FILTERS[step.backend][step.interpolation]
    if step.backend == 'pillow':
        return np.asarray(Image.fromarray(image).resize((size[1], size[0]), resampling))
    return cv2.resize(image, (size[1], size[0]), interpolation=resampling)


def _crop_image(image: np.ndarray, step: Step) -> np.ndarray:
    size = step.size or [step.fraction * min(image.shape[:2])] * 2
    top, left = (max(round((side - kept) / 2), 0) for side, kept in zip(image.shape, size))
    return image[top : top + int(size[0]), left : left + int(size[1])]


def apply_steps(steps: Sequence[Step], bgr: np.ndarray) -> np.ndarray:
    """Return the uint8 pixels (H, W, C), RGB or gray, that `steps` make of a decoded image."""
    image = bgr
    for step in steps:
        if step.operation == 'gray':
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        else:
            image = (_crop_image if 'crop' in step.operation else _resize_image)(image, step)
    return image[..., None].copy() if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def get_antialiased_side(steps: Sequence[Step]) -> int | None:
    """Return the side that the first step resizes to, if it averages all the pixels it drops.

    OpenCV's filters read a few pixels only, so a JPEG at a reduced scale changes their result.
    """
    is_antialiased = steps[0].backend == 'pillow' and 'resize' in steps[0].operation
    return max(steps[0].size) if is_antialiased else None
