import socket

import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image

from ..helpers import build_stock_runner
from .helpers import CLASSES, PIPELINE


@pytest.fixture(autouse=True)
def _forbid_network(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail('Something tried to use the network.')

    monkeypatch.setattr(socket, 'getaddrinfo', refuse)


@pytest.fixture(scope='session')
def photos(tmp_path_factory):
    """72 noisy images in four class directories, which differ in colour."""
    root, random = tmp_path_factory.mktemp('photos'), np.random.default_rng(0)
    colours = [(170, 90, 90), (90, 170, 90), (90, 90, 170), (150, 120, 90)]
    for name, colour in zip(CLASSES, colours):
        (root / name).mkdir()
        for number in range(18):
            size = (*random.integers(30, 50, 2), 3)
            pixels = random.normal(random.normal(colour, 25), 30, size).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f'{number:02}.jpg')
    return root


@pytest.fixture(scope='session')
def trained(photos, tmp_path_factory):
    """(config file, checkpoint) of MMEngine's own Runner: ACAD with EMA, on `photos`."""
    directory = tmp_path_factory.mktemp('trained')
    dataset = dict(type='CustomDataset', data_root=str(photos), pipeline=PIPELINE)
    loader = dict(batch_size=12, dataset=dataset, collate_fn=dict(type='default_collate'))
    cfg = Config(
        dict(
            default_scope='mmpretrain',
            log_level='ERROR',
            work_dir=str(directory),
            randomness=dict(seed=0),
            data_preprocessor=dict(mean=[120, 110, 100], std=[50, 55, 60], to_rgb=True),
            model=dict(
                type='ImageClassifier',
                backbone=dict(type='CompactResNet', widths=(8, 64), depths=(1, 1)),
                head=dict(type='ACADClsHead', num_classes=4, in_channels=64),
            ),
            custom_hooks=[dict(type='ACADHook'), dict(type='EMAHook', momentum=0.3)],
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.2, momentum=0.9)),
            train_cfg=dict(by_epoch=True, max_epochs=3),
            train_dataloader=loader | dict(sampler=dict(type='DefaultSampler', shuffle=True)),
            test_dataloader=loader | dict(sampler=dict(type='DefaultSampler', shuffle=False)),
            test_evaluator=dict(type='Accuracy'),
            test_cfg={},
        )
    )
    cfg.dump(directory / 'config.py')
    build_stock_runner(cfg).train()
    return directory / 'config.py', directory / 'epoch_3.pth'


@pytest.fixture(scope='session')
def tested(trained, tmp_path_factory):
    """Each photo's record from MMEngine's own test loop, by path."""
    cfg = Config.fromfile(trained[0])
    cfg.work_dir, cfg.load_from = str(tmp_path_factory.mktemp('tested')), str(trained[1])
    runner, samples = build_stock_runner(cfg), []
    runner.test_evaluator.process = lambda data_samples, data_batch: samples.extend(data_samples)
    runner.test_evaluator.evaluate = lambda size: {}
    runner.test()
    return {sample.img_path: sample for sample in samples}
