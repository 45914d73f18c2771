"""Batch sources: one array with batched augmentations, or MMPretrain's per-image transforms."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import RandomFlip
from mmengine.dataset import Compose
from mmpretrain.datasets.transforms import RandomCrop
from torch import Generator, Tensor
from torch.utils.data import Dataset, get_worker_info

from ...errors import DataError
from .cache import PackedImages

BatchRequest = tuple[Any, int]  # the dataset indices of a batch, and its seed
# Maps uint8 images (B, H, W, C) and a generator on their device to augmented images.
Augmentation = Callable[[Tensor, Generator], Tensor]
FLIP_AXES = {'horizontal': (2,), 'vertical': (1,), 'diagonal': (1, 2)}
UPLOAD_CHUNK_BYTES = 2**28
# On MPS a non-blocking copy may read its source after that was freed (PyTorch issue 189690).
NON_BLOCKING_DEVICES = ('cuda',)


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type in NON_BLOCKING_DEVICES)


def crop_batch(images: Tensor, generator: Generator, *, size: Any, padding: int) -> Tensor:
    if padding:
        images = F.pad(images, (0, 0, *[padding] * 4))
    height, width = min(size[0], images.shape[1]), min(size[1], images.shape[2])
    windows = images.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
    top, left = (
        torch.randint(offset_count, (len(images),), generator=generator, device=images.device)
        for offset_count in windows.shape[1:3]
    )
    return windows[torch.arange(len(images), device=images.device), top, left]


def flip_batch(images: Tensor, generator: Generator, *, probability: float, axes: Any) -> Tensor:
    draws = torch.rand(len(images), 1, 1, 1, generator=generator, device=images.device)
    return torch.where(draws < probability, images.flip(axes), images)


def make_batched_augmentation(transform: Any) -> Augmentation | None:
    """Return a batched function with the distribution of `transform`, or None if there is none."""
    if type(transform) is RandomCrop and not transform.pad_if_needed:
        padding = transform.padding or 0
        if isinstance(padding, int) and (not padding or transform.pad_val == 0):
            return partial(crop_batch, size=transform.crop_size, padding=padding)
    if type(transform) is RandomFlip and isinstance(transform.direction, str):
        return partial(flip_batch, probability=transform.prob, axes=FLIP_AXES[transform.direction])
    return None


def _get_single_label(labels: Any, path: str | None) -> int:
    if np.size(labels) != 1:
        raise DataError(
            f'{path or "An image"} has {np.size(labels)} labels, but the fast path expects one. '
            'Set fast=False in `cfg_options`.'
        )
    return int(np.asarray(labels).item())


class StackedSource(Dataset):
    """Returns batches (B, H, W, C) of cached images that all have the same shape."""

    def __init__(self, dataset: Any, images: PackedImages) -> None:
        self._images = images
        self._device_images: Tensor | None = None
        infos = map(dataset.get_data_info, range(len(dataset)))
        labels, paths = zip(*((info.get('gt_label', []), info.get('img_path')) for info in infos))
        self._labels = torch.tensor(list(map(_get_single_label, labels, paths)))
        self._paths = np.array(paths, object)

    def upload_images(self, device: torch.device) -> None:
        images = self._images.get_stacked_view()
        self._device_images = torch.empty(images.shape, dtype=torch.uint8, device=device)
        self._labels = self._labels.to(device)
        step = max(UPLOAD_CHUNK_BYTES // images[0].nbytes, 1)
        for start in range(0, len(images), step):
            self._device_images[start : start + step] = torch.tensor(images[start : start + step])

    def __getitem__(self, request: BatchRequest) -> dict:
        indices: Any = np.array(request[0])
        paths = self._paths[indices].tolist()
        if (images := self._device_images) is None:
            inputs = torch.from_numpy(self._images.get_stacked_view()[indices])
        else:
            indices = move_to_device(torch.from_numpy(indices), images.device)
            inputs = images[indices]
        labels = self._labels[indices]
        return {'inputs': inputs, 'labels': labels, 'indices': request[0], 'paths': paths}


class PerImageSource(Dataset):
    """Returns batches (B, C, H, W) from `dataset`, or from `transforms` on its cached `images`."""

    def __init__(
        self, dataset: Any, images: PackedImages | None = None, transforms: Sequence[Any] = ()
    ) -> None:
        self._dataset, self._images, self._pipeline = dataset, images, Compose(transforms)

    def _load_item(self, index: int) -> dict:
        if self._images is None:
            return self._dataset[index]
        image = self._images[index]
        results = {'img': image, 'img_shape': image.shape[:2], 'ori_shape': image.shape[:2]}
        # A transform may reject an image, and then the dataset draws another.
        return self._pipeline(self._dataset.get_data_info(index) | results) or self._dataset[index]

    def __getitem__(self, request: BatchRequest) -> dict:
        indices, seed = request
        if get_worker_info():  # a persistent worker's state would depend on the earlier epochs
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        items = [self._load_item(index) for index in indices]
        images, samples = ([item[key] for item in items] for key in ('inputs', 'data_samples'))
        paths = [sample.get('img_path') for sample in samples]
        labels = [sample.get('gt_label', torch.empty(0)).numpy() for sample in samples]
        has_one_shape = all(image.shape == images[0].shape for image in images)
        return {
            'inputs': torch.stack(images) if has_one_shape else images,
            'labels': torch.tensor(list(map(_get_single_label, labels, paths))),
            'indices': [sample.get('sample_idx') for sample in samples],
            'paths': paths,
        }
