"""Writes `version_1/own_data`. Run it with the package of commit 443d0f1 first on the path.

The images are seeded noise, which the tests generate again with `create_images`.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

TINY_MODEL = [
    'model.backbone.pretrained=False',
    'model.backbone.channels=(4,4,4,8)',
    'model.head.in_channels=(16,8)',
    'optim_wrapper.optimizer.lr=0.01',
    'fast.bf16=False',
    'default_hooks.checkpoint.max_keep_ckpts=1',
]


def create_images(directory):
    random = np.random.RandomState(0)
    for name, color in {'red': (170, 90, 90), 'blue': (90, 90, 170)}.items():
        (directory / name).mkdir(parents=True)
        for index in range(10):
            pixels = random.normal(color, 40, (20, 20, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / name / f'{index}.bmp')


def write_run(scratch_directory, output_directory):
    from fgreg_plugin.cli import main

    os.chdir(scratch_directory)
    create_images(Path('data'))
    options = '--data data --work-dir run --method acad+sps --backbone test_resnet --size 32'
    assert main(['train', *options.split(), '--epochs', '4', '--cfg-options', *TINY_MODEL]) == 0
    assert main(['predict', 'run/model.pth', 'data', '--out', 'run/predictions.csv']) == 0
    assert main(['test', 'run/model.pth', '--out', 'run/metrics.json']) == 0
    assert main(['export', 'run/model.pth']) == 0
    ignored = shutil.ignore_patterns('*.log', '.*', 'scalars.json', '2*.json', 'epoch_*')
    shutil.copytree('run', output_directory, ignore=ignored)


if __name__ == '__main__':
    write_run(sys.argv[1], Path(__file__).parent / 'version_1' / 'own_data')
