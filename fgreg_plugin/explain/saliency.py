"""Operations on saliency maps: upsampling, deleting salient cells, and locating cells."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UsageError

DELETED_FRACTIONS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)
FIT_POINTS_PER_SIDE = 64
FIT_TOLERANCE = 0.02  # as a fraction of the image's side; half a pixel is added for tiny images


def make_heat_map(cells: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample maps (N, h, w) bilinearly to `size`, and rescale each to [0, 1]."""
    heat = F.interpolate(cells[:, None], tuple(size), mode='bilinear')[:, 0]
    heat = heat - heat.amin((1, 2), keepdim=True)
    return heat / heat.amax((1, 2), keepdim=True).clamp_min(torch.finfo(heat.dtype).tiny)


def rank_cells(saliency: Tensor, generator: torch.Generator) -> Tensor:
    """Rank the cells of a map (h, w), from 0 for the most salient. Ties are broken at random."""
    shuffle = torch.randperm(saliency.numel(), generator=generator).to(saliency.device)
    order = shuffle[saliency.flatten()[shuffle].argsort(descending=True, stable=True)]
    return order.argsort().reshape(saliency.shape)


def delete_cells(image: Tensor, ranks: Tensor) -> Tensor:
    """Return a copy of `image` (C, H, W) for each of `DELETED_FRACTIONS` (Petsiuk et al., 2018).

    That fraction of the cells, those with the lowest `ranks`, takes the image's mean color.
    """
    counts = (image.new_tensor(DELETED_FRACTIONS) * ranks.numel()).round()
    is_deleted = ranks < counts[:, None, None]
    masks = F.interpolate(is_deleted[:, None].float(), image.shape[1:], mode='nearest-exact')
    return image.lerp(image.mean((1, 2), keepdim=True), masks)


def fit_input_to_image_transform(
    preprocess: Callable[[np.ndarray], np.ndarray], height: int, width: int
) -> np.ndarray:
    """Fit the 3x3 affine map from (x, y, 1) in a model's input to the image, both in [0, 1].

    `preprocess` maps one 8-bit grayscale image to another. It receives ramps whose pixels hold
    their own coordinates, so any mix of resizing, cropping, padding and flipping is recovered.
    """
    x_ramp, y_ramp = ((np.arange(side) + 0.5) / side * 255 for side in (width, height))
    x, y, white, black = (
        preprocess(np.broadcast_to(np.round(values).astype(np.uint8), (height, width)).copy())
        for values in (x_ramp, y_ramp[:, None], 255, 0)
    )
    stride = max(min(x.shape) // FIT_POINTS_PER_SIDE, 1)
    is_unpadded = (white == 255) & (black == 0)
    rows, columns = (indices * stride for indices in is_unpadded[::stride, ::stride].nonzero())
    inputs = np.stack([(columns + 0.5) / x.shape[1], (rows + 0.5) / x.shape[0], rows * 0 + 1], 1)
    sources = np.stack([x[rows, columns], y[rows, columns]], 1) / 255
    fit = np.linalg.lstsq(inputs, sources, rcond=None)[0]
    is_affine = (np.abs(inputs @ fit - sources) < FIT_TOLERANCE + 0.5 / min(height, width)).all()
    if not is_affine or abs(np.linalg.det(fit[:2])) < 1e-9:
        raise UsageError(f'The preprocessing of a {width}x{height} image is not an affine map.')
    return np.vstack([fit.T, (0, 0, 1)])


def compute_cell_centers(transform: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return the image coordinates (rows * columns, 2) of a grid that covers the model's input."""
    y, x = np.indices((rows, columns)).reshape(2, -1) + 0.5
    return (transform[:2] @ np.stack([x / columns, y / rows, np.ones_like(x)])).T
