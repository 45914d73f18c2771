"""Trains the configs in configs/baselines on the digits."""

from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dist import all_gather

from fgreg_plugin.engine.fast import FastTrainLoop
from fgreg_plugin.training.config_files import CONFIG_DIR, read_config
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config

BASELINES = sorted(path.stem for path in (CONFIG_DIR / 'baselines').glob('*.py'))


def read_model_config(name):
    return read_config(str(CONFIG_DIR / 'baselines' / f'{name}.py')).model


def build_baseline_runner(name, work_dir, **options):
    model = read_model_config(name)
    options = {
        'model.type': model.type,
        'model.regularisers': model.regularisers,
        'model.backbone.widths': (8, 8, 8, 8, 16),
        'model.backbone.depths': (1, 1, 1, 1, 1),
        'model.head.in_channels': 16,
        'train_dataloader.dataset.serialize_data': False,  # avoids a slow garbage collection
        **options,
    }
    cfg = make_tiny_config('plain_digits', work_dir, **options)
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    return build_runner(Config(cfg.to_dict(), format_python_code=False))


def train_on_two_processes(output_directory):
    torch.distributed.init_process_group('gloo')  # unlike NCCL, it can share one GPU
    for name in BASELINES:
        options = {
            'launcher': 'pytorch',
            'train_cfg.max_epochs': 1,
            'train_dataloader.batch_size': 8,
        }
        runner = build_baseline_runner(name, Path(output_directory, name), **options)
        runner.train()
        model = runner.classifier
        kernels = [value for key, value in model.named_buffers() if key.endswith('kernels')]
        state = torch.cat([tensor.detach().flatten() for tensor in [*model.parameters(), *kernels]])
        assert state.isfinite().all() and torch.equal(*all_gather(state)), name
        if runner.rank == 0:
            images = torch.rand(3, 1, 8, 8)
            torch.save((images, model.eval()(images)), Path(output_directory, name, 'example.pt'))
        assert runner.iter == 4 and isinstance(runner.train_loop, FastTrainLoop), name
    torch.distributed.destroy_process_group()
