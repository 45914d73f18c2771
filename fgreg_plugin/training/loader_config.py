"""The configs of the recipe's data loaders."""

import os

from mmengine.device import get_device

BATCH_SIZE = 16
CROP_FRACTION = 7 / 8  # of each side, which enlarges the subject and drops what only borders on it


def make_loader(dataset: dict, split: str, batch_size: int, *transforms: dict) -> dict:
    """Return the config of a loader of one split, whose pipeline has `transforms`."""
    pipeline = [*transforms, dict(type='PackInputs')]
    return dict(
        batch_size=batch_size,
        drop_last=split == 'train',  # batch norm cannot train on a last batch of one small image
        num_workers=0 if get_device() == 'cpu' else min(8, os.cpu_count() or 1),
        sampler=dict(type='DefaultSampler', shuffle='train' in split),
        dataset=dict(type='LabelledImages', split=split, pipeline=pipeline, **dataset),
    )


def make_resize(size: int) -> dict:
    """Return the resize before a crop of `size`. Pillow's is antialiased, and ONNX has it too."""
    side = round(size / CROP_FRACTION)
    return dict(type='Resize', scale=(side, side), backend='pillow', interpolation='bicubic')
