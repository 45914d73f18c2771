"""Trains, tests, attacks and predicts on `simdevice`, in one process since imports are slow."""

from . import simdevice  # isort: skip

import sys
from pathlib import Path

import timm
import torch
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS, MODELS
from PIL import Image

from fgreg_plugin.cli import main

from .datasets.scenes import create_bursts
from .helpers import make_tiny_config

recorded_scores = []


@HOOKS.register_module()
class ScoreRecorderHook(Hook):
    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        images = torch.stack(list(data_batch['inputs'])).cpu()
        recorded_scores.append((images, torch.stack([item.pred_score.cpu() for item in outputs])))

    after_val_iter = after_test_iter


def run_command(*arguments):
    simdevice.sync_counts.clear()
    assert not main(list(map(str, arguments))), arguments
    assert simdevice.sync_counts, f'{arguments} did not use the device'


def compute_host_scores(cfg, checkpoint, images):
    model = MODELS.build(cfg.model).eval()
    model.load_state_dict(torch.load(checkpoint, 'cpu', weights_only=False)['state_dict'])
    return torch.stack([sample.pred_score for sample in model(images / 255, mode='predict')])


directory = Path(sys.argv[1])
config, checkpoint = directory / 'config.py', directory / 'run' / 'epoch_1.pth'
options = {'train_cfg.max_epochs': 1, 'log_level': 'INFO', 'model.head.num_classes': 10}
cfg = make_tiny_config('acad_digits', checkpoint.parent, **options)
cfg.custom_hooks.append(dict(type='ScoreRecorderHook'))
cfg.dump(config)
run_command('train', config)
run_command('test', config, checkpoint)
run_command('test', config, checkpoint, '--no-fast')
assert len(recorded_scores) == 3
for images, scores in recorded_scores:  # under TF32 they would differ by more
    torch.testing.assert_close(
        scores, compute_host_scores(cfg, checkpoint, images), rtol=2e-6, atol=0
    )

run_command('test', config, checkpoint, '--amp')
run_command(
    'robustness',
    checkpoint,
    '--eps',
    '0.5',
    '--max-images',
    '2',
    '--no-checks',
    '--out',
    directory / 'report',
)
Image.linear_gradient('L').resize((8, 8)).save(directory / 'image.png')
run_command('predict', checkpoint, directory / 'image.png')

torch.save(timm.create_model('test_vit', img_size=32).state_dict(), directory / 'vit.pth')
run_command(
    *('train', '--data', create_bursts(directory / 'data', 3, 1), '--work-dir', directory / 'own'),
    *('--backbone=test_vit', '--size=32', '--epochs=1', f'--backbone-weights={directory}/vit.pth'),
)
