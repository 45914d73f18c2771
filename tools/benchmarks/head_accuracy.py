"""Fine-tunes pretrained timm families on CUB's layout with the plain head, ACAD, SPS and both."""

import argparse
import json
from pathlib import Path
from typing import Any

import timm
from mmengine.config import Config

from fgreg_plugin import train_model
from fgreg_plugin.models import add_head
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.fine_tuning_recipe import ADAMW, HEAD_RATE_TIMES_WIDTH

BACKBONES = (
    'resnet18.tv_in1k',
    'mobilenetv3_small_100.lamb_in1k',
    'convnext_atto.d2_in1k',
    'vit_tiny_patch16_224.augreg_in21k_ft_in1k',
    'swin_tiny_patch4_window7_224.ms_in1k',
)
# ACAD's gain is the recipe's: the paper's 1 needs many more epochs.
METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    'plain': {},
    'acad': dict(gain=4),
    'sps': {},
    'acad+sps': dict(acad=dict(gain=4)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('cub', help="a directory in CUB's layout")
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/head_accuracy'))
    parser.add_argument('--backbones', nargs='+', default=BACKBONES)
    parser.add_argument('--size', type=int, default=96)
    parser.add_argument('--epochs', type=int, default=2)
    parser.add_argument('--frozen-share', type=float, default=0.75)


def make_plain_config(name: str, args: argparse.Namespace) -> Config:
    config, model = read_config('plain_r18_cub_cpu'), timm.create_model(name, num_classes=0)
    weights, width = model.pretrained_cfg, model.head_hidden_size
    backbone = dict(type='TimmEncoder', model_name=name, pretrained=True)
    backbone |= dict(img_size=args.size) if weights.get('fixed_input_size') else {}
    config.model = dict(
        type='ImageClassifier',
        backbone=backbone | dict(frozen_share=args.frozen_share),
        head=dict(type='LinearClsHead', in_channels=width),
    )
    config.data_preprocessor.update({k: [255 * v for v in weights[k]] for k in ('mean', 'std')})
    head_mult = HEAD_RATE_TIMES_WIDTH / width / ADAMW['lr']
    rates = dict(head_mult=head_mult, pretrained_mult=0.1, first_layer_mult=0.1)
    config.optim_wrapper = dict(optimizer=ADAMW, constructor='LayerRates', paramwise_cfg=rates)
    config.train_cfg.update(max_epochs=args.epochs, val_interval=args.epochs)
    config.default_hooks.checkpoint = None
    for stage in ('train', 'val', 'test'):
        loader = config[f'{stage}_dataloader']
        loader.num_workers = 0
        _, resize, crop, *_ = loader.dataset.pipeline
        resize.scale, crop.crop_size = (args.size * 8 // 7,) * 2, args.size
    return config


def run(args: argparse.Namespace) -> None:
    for name in args.backbones:
        plain = make_plain_config(name, args)
        for method, options in METHOD_OPTIONS.items():
            work_dir = args.work_dir / f'{name}-{method}'
            if not (result_file := work_dir / 'metrics.json').exists():
                config = plain if method == 'plain' else add_head(plain, method, **options)
                if 'sps' in method:
                    config.val_evaluator = [*config.val_evaluator, dict(type='BranchAccuracy')]
                result = train_model(config, data_root=args.cub, work_dir=work_dir)
                result_file.write_text(json.dumps(result.metrics))
            metrics = json.loads(result_file.read_text())
            accuracies = {k: round(v, 1) for k, v in metrics.items() if k.startswith('accuracy')}
            print(name, method, accuracies, flush=True)
