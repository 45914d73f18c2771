import os

if 'PYTEST_XDIST_WORKER' in os.environ:  # workers that each used every core would crawl
    os.environ['OMP_NUM_THREADS'] = '1'
# Otherwise the configs would train in bf16 on some machines, and tolerances are those of fp32.
os.environ.setdefault('ONEDNN_MAX_CPU_ISA', 'AVX2')

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from mmengine.registry import init_default_scope
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from fgreg_plugin.training.experiment import build_runner

from .helpers import make_tiny_config
from .runner_startup import cache_runner_startup

settings.register_profile('quick', derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile('quick')
CLASS_NAMES = ('001.<b>Auk', '002.Great Tit', '=1+1 山雀')


@pytest.fixture(autouse=True)
def _seed_torch():
    init_default_scope('mmpretrain')
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope='session')
def _use_temporary_cache(tmp_path_factory):
    os.environ['FGREG_CACHE_DIR'] = str(tmp_path_factory.mktemp('cache'))


@pytest.fixture(autouse=True, scope='session')
def _cache_runner_startup():
    with cache_runner_startup():
        yield


@pytest.fixture
def cub_root(tmp_path):
    """Three classes of noise in CUB's layout: eight training and four test images."""
    root, random = tmp_path / 'cub', np.random.default_rng(0)
    (root / 'images' / 'a folder').mkdir(parents=True)
    ids = range(1, 13)
    for image_id in ids:
        pixels = random.integers(0, 256, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(root / 'images' / 'a folder' / f'{image_id}.jpg')
    for name, lines in {
        'classes.txt': (f'{i} {name}' for i, name in enumerate(CLASS_NAMES, 1)),
        'images.txt': (f'{i} a folder/{i}.jpg' for i in ids),
        'image_class_labels.txt': (f'{i} {i % 3 + 1}' for i in ids),
        'train_test_split.txt': (f'{i} {int(i <= 8)}' for i in ids),
    }.items():
        (root / name).write_text('\n'.join(lines) + '\n', encoding='utf-8')
    return root


@pytest.fixture(scope='session')
def digits():
    """A small trained CNN, and 100 images with labels that it has not seen."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(data.target)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(144, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(1500, (150, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval(), images[-100:], labels[-100:]


@pytest.fixture(scope='session')
def trained_acad(tmp_path_factory):
    """(config file, checkpoint) of an ACAD model that has really learnt the digits."""
    directory = tmp_path_factory.mktemp('acad')
    options = {
        'train_cfg.max_epochs': 5,
        'train_dataloader.dataset.indices': 1280,
        'test_dataloader.dataset.indices': 61,
        'test_dataloader.batch_size': 16,
    }
    cfg = make_tiny_config('acad_digits', directory, **options)
    cfg.dump(directory / 'config.py')
    build_runner(cfg).train()
    return directory / 'config.py', directory / 'epoch_5.pth'
