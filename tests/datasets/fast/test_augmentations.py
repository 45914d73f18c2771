"""MMPretrain's transforms are the oracle for their batched equivalents."""

from collections import Counter

import numpy as np
import pytest
import torch
from mmpretrain.registry import TRANSFORMS
from scipy.stats import chi2_contingency

from fgreg_plugin.datasets.fast.sources import make_batched_augmentation

DRAW_COUNT = 1500


@pytest.mark.parametrize(
    'transform_cfg',
    [
        dict(type='RandomCrop', crop_size=(3, 4)),
        dict(type='RandomCrop', crop_size=5, padding=2),
        dict(type='RandomCrop', crop_size=(9, 5)),
        dict(type='RandomFlip', prob=0.5),
        dict(type='RandomFlip', prob=0.2, direction='vertical'),
        dict(type='RandomFlip', prob=0.9, direction='diagonal'),
    ],
    ids=str,
)
def test_batched_augmentation_matches_upstream_distribution(transform_cfg):
    np.random.seed(0)
    image = np.arange(1, 91, dtype=np.uint8).reshape(5, 6, 3)
    transform = TRANSFORMS.build(transform_cfg)
    expected = [transform({'img': image})['img'] for _ in range(DRAW_COUNT)]
    batch = torch.from_numpy(image).expand(DRAW_COUNT, -1, -1, -1)
    actual = make_batched_augmentation(transform)(batch, torch.Generator().manual_seed(0)).numpy()
    counts = [
        Counter((output.shape, output.tobytes()) for output in group)
        for group in (expected, actual)
    ]
    assert counts[0].keys() == counts[1].keys()
    assert chi2_contingency([[group[key] for key in counts[0]] for group in counts]).pvalue > 0.001


@pytest.mark.parametrize(
    'transform_cfg',
    [
        dict(type='RandomCrop', crop_size=4, padding=1, pad_val=128),
        dict(type='RandomCrop', crop_size=4, padding=(1, 2)),
        dict(type='RandomCrop', crop_size=4, pad_if_needed=True),
        dict(type='RandomFlip', prob=0.5, direction=['horizontal', 'vertical']),
    ],
    ids=str,
)
def test_unsupported_settings_are_not_batched(transform_cfg):
    assert make_batched_augmentation(TRANSFORMS.build(transform_cfg)) is None
