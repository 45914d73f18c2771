import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from uuid import uuid4

import torch
from mmengine.runner import Runner
from mmpretrain.structures import DataSample
from torch import nn

from fgreg_plugin.training.config_files import read_config

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / 'shared' / 'data'


def make_data_samples(labels):
    return [DataSample().set_gt_label(int(label)) for label in labels]


def make_tiny_config(name, work_dir, **options):
    """A shipped digits config, cut to two epochs of four steps on a narrow network."""
    cfg = read_config(name)
    cfg.merge_from_dict(
        {
            'work_dir': str(work_dir),
            'log_level': 'ERROR',
            'fast.bf16': False,
            'model.backbone.widths': (8, 32, 128),
            'train_cfg.max_epochs': 2,
            'train_cfg.val_interval': 1,
            'train_dataloader.batch_size': 16,
            'train_dataloader.dataset.indices': 64,
            'val_dataloader.dataset.indices': 21,
            'test_dataloader.dataset.indices': 21,
            # Serialising collects garbage, which takes longer than these runs.
            **{f'{s}_dataloader.dataset.serialize_data': False for s in ('train', 'val', 'test')},
            'test_evaluator': cfg.val_evaluator,
            'env_cfg.cudnn_benchmark': False,
            'randomness.deterministic': False,
        }
    )
    cfg.merge_from_dict(deepcopy(options))  # merging removes `_delete_` from its argument
    return cfg


def build_stock_runner(cfg):
    """MMEngine's own, which would share its logs with any other that started in that second."""
    cfg.experiment_name = uuid4().hex
    return Runner.from_cfg(cfg)


def run(*command, cwd=ROOT):
    """Run a program in this environment, and return what it printed."""
    env = os.environ | {'PYTHON': sys.executable, 'PYTHONPATH': str(ROOT)}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def make_linear_model(num_classes, shape=(1, 6, 6), seed=0):
    torch.manual_seed(seed)
    linear = nn.Linear(torch.Size(shape).numel(), num_classes)
    with torch.no_grad():  # centred on grey, so that every class occurs
        linear.weight.normal_()
        linear.bias.copy_(-0.5 * linear.weight.sum(1))
    return nn.Sequential(nn.Flatten(), linear)


class Mapped(nn.Module):
    """A model with a function before it, after it, or both."""

    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))
