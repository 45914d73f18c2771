"""Whole epochs on the fast path, beside stock MMPretrain and a plain timm loop."""

import argparse
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmpretrain.registry import MODELS
from torch import nn

from fgreg_plugin.patches.amp import has_fast_bf16
from fgreg_plugin.report.terminal import print_table
from fgreg_plugin.training.config_files import read_config

from .train_runs import Timing, measure_matmul_flops, run_in_subprocess, time_runner, time_timm_loop


class Case(NamedTuple):
    config: str
    data: str
    cpu_images: int  # an accelerator takes all
    # For the method's cost: the head to compare with, and the shapes of the backbone's output.
    baseline: dict | None = None
    maps: tuple[tuple[int, int, int], ...] = ()


PLAIN = {'type': 'LinearClsHead'}
CASES = {
    'small-fmnist': Case('acad_small_fmnist', 'fmnist', 3200, PLAIN, ((256, 4, 4),)),
    'acad-fmnist': Case('acad_r18_fmnist', 'fmnist', 256, PLAIN, ((512, 2, 2),)),
    'acad-cub': Case('acad_r18_cub', 'cub', 32, PLAIN, ((512, 14, 14),)),
    'sps-cub': Case('sps_r50_cub', 'cub', 16, {'noise': 'none'}, ((1024, 28, 28), (2048, 14, 14))),
    'stock-config': Case('mmpretrain::res2net/res2net50-w14-s8_8xb32_in1k.py', 'cub', 32),
    'stock-fmnist': Case('mmpretrain::resnet/resnet34_8xb32_in1k.py', 'fmnist', 3200),
}
COLUMNS = (
    'Run',
    'Images/s',
    'Over stock',
    'Over --amp',
    'Start-up (s)',
    'Matrix rate (%)',
    'Peak MB',
    'Top-1',
)


@MODELS.register_module()
class FixedMaps(nn.Module):
    """A backbone that costs nothing, so that a head's cost is not lost in a step's noise."""

    def __init__(self, maps: tuple) -> None:
        super().__init__()
        self.scale, self.maps = nn.Parameter(torch.ones(())), [torch.rand(item) for item in maps]

    def forward(self, images: torch.Tensor) -> tuple:
        self.maps = [item.to(images.device) for item in self.maps]
        return tuple((item * self.scale).expand(len(images), -1, -1, -1) for item in self.maps)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('--fmnist', metavar='DIR', help="Fashion-MNIST's four .gz files")
    add('--cub', metavar='DIR', help='CUB-200-2011, or a part of it in its layout')
    add('--cases', nargs='+', choices=CASES, help='(default: all whose data is given)')
    add('--config', help='another MMPretrain config for the stock-* cases')
    add('--images', type=int, help='in an epoch (default: a few batches on a CPU, otherwise all)')
    add('--epochs', type=int, default=3)
    add('--seed', type=int, default=0)
    add('--accuracy', type=int, metavar='N', help='also test the last epoch on N images')
    add('--compile', action='store_true', help='add rows for torch.compile')
    add('--only', nargs='+', metavar='RUN', help='only the rows with these names')


def _build_config(case: Case, args: argparse.Namespace, changes: dict) -> Config:
    is_upstream = '::' in case.config
    cfg = read_config(args.config if args.config and is_upstream else case.config)
    for split, loader in (('train', cfg.train_dataloader), ('test', cfg.val_dataloader)):
        if is_upstream and case.data == 'cub':
            loader.dataset = ConfigDict(type='CUBBirds', pipeline=loader.dataset.pipeline)
        elif is_upstream:  # the preprocessor's three means broadcast the gray channel
            pipeline = [dict(type='Resize', scale=32), dict(type='PackInputs')]
            loader.dataset = ConfigDict(type='FashionMNIST', pipeline=pipeline)
        loader.dataset.update(split=split, data_root=getattr(args, case.data))
        for step in loader.dataset.pipeline if changes.get('fast') is False else ():
            if step.type == 'LoadImageFromFile':
                step.type = 'mmengine.LoadImageFromFile'  # MMCV's, which the plugin replaces
    if is_upstream:
        cfg.model.head.num_classes, cfg.train_dataloader.batch_size = None, 32
        cfg.param_scheduler = dict(type='CosineAnnealingLR', by_epoch=False)
        cfg.optim_wrapper.optimizer.lr = min(cfg.optim_wrapper.optimizer.lr, 0.01)
    if 'pretrained' in cfg.model.backbone:
        cfg.model.backbone.pretrained = False
    default_count = case.cpu_images if get_device() == 'cpu' else None
    cfg.train_dataloader.dataset.indices = args.images or default_count
    cfg.val_dataloader.dataset.indices, cfg.val_evaluator = args.accuracy, dict(type='Accuracy')
    if not args.accuracy:
        cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    cfg.default_hooks.checkpoint, cfg.randomness.seed = None, args.seed
    cfg.log_level, cfg.env_cfg.cudnn_benchmark = 'ERROR', True
    cfg.train_cfg.update(max_epochs=args.epochs, val_interval=args.epochs)
    cfg.merge_from_dict(changes)
    return cfg


def _list_runs(args: argparse.Namespace) -> Iterator[tuple]:
    """Yield each row's name, its timing function and its changes to the config."""
    stock, fast = {'fast': False}, {'fast': {'cuda_graph': True}}
    many_workers = {'train_dataloader.num_workers': min(os.cpu_count() or 1, 12)}
    yield 'stock', time_runner, stock
    if get_device() == 'cpu':  # where workers take cores from the model
        yield 'stock-no-workers', time_runner, stock | {'train_dataloader.num_workers': 0}
    else:
        amp = stock | {'optim_wrapper.type': 'AmpOptimWrapper'}
        yield 'amp', time_runner, amp
        yield 'amp-many-workers', time_runner, amp | many_workers
        yield 'fast-no-graph', time_runner, {'fast': {'cuda_graph': False}}
    yield 'timm', time_timm_loop, {} if get_device() == 'cpu' else many_workers
    yield 'fast', time_runner, fast
    if args.compile:
        yield 'fast-compiled', time_runner, {'fast': {'cuda_graph': 'force'}, 'compile': True}


def _measure_method_cost(case: Case, args: argparse.Namespace, fast: Timing) -> str:
    seconds = []
    for head in ({}, case.baseline):
        cfg = _build_config(
            case,
            args,
            {'model.head': head, 'fast': {'cuda_graph': 'force'}, 'train_cfg.max_epochs': 8},
        )
        batch_size = cfg.train_dataloader.batch_size
        steps = 1 if get_device() == 'cpu' and len(case.maps) > 1 else 20
        cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
        cfg.model.backbone = dict(type='FixedMaps', maps=case.maps)
        cfg.model.head.num_classes = None
        cfg.train_dataloader.dataset = dict(
            type='Digits', indices=steps * batch_size, pipeline=[dict(type='PackInputs')]
        )
        cfg.data_preprocessor = dict(mean=[0.0], std=[255.0])
        seconds.append(run_in_subprocess(time_runner, cfg).epoch / steps)
    added, step = seconds[0] - seconds[1], fast.epoch / fast.images * batch_size
    return (
        f'The method adds {added * 1e3:.2f} ms to a step of {(step - added) * 1e3:.1f} ms with '
        f'{case.baseline}: {added / (step - added):.2%}.'
    )


def run(args: argparse.Namespace) -> None:
    if args.epochs < 2:
        raise SystemExit('--epochs must be at least 2: the first counts as start-up.')
    rate = run_in_subprocess(measure_matmul_flops)
    precision = 'bf16' if run_in_subprocess(has_fast_bf16) else 'fp32'
    print(f'Matrix rate: {rate / 1e9:,.0f} GFLOP/s in {precision}')
    for name in args.cases or [name for name, case in CASES.items() if getattr(args, case.data)]:
        case = CASES[name]
        timings = {
            label: run_in_subprocess(function, _build_config(case, args, changes))
            for label, function, changes in _list_runs(args)
            if not args.only or label in args.only
        }
        speeds = {label: item.images / item.epoch for label, item in timings.items()}
        stock, amp = (  # the fastest variant of each
            max((speed for label, speed in speeds.items() if label.startswith(peer)), default=0)
            for peer in ('stock', 'amp')
        )
        rows = [
            (
                label,
                f'{speeds[label]:,.2f}',
                *(f'{speeds[label] / peer:.2f}x' if peer else '' for peer in (stock, amp)),
                f'{item.startup:.1f}',
                f'{100 * speeds[label] * item.flops / rate:.0f}',
                f'{item.memory_mb:,.0f}',
                f'{item.accuracy:.2f}' if item.accuracy else '',
            )
            for label, item in timings.items()
        ]
        print(f'\n{name}: {next(iter(timings.values())).images} images in an epoch')
        print_table(COLUMNS, rows, numeric=range(1, len(COLUMNS)))
        if case.baseline and not args.only:
            print(_measure_method_cost(case, args, timings['fast']), flush=True)
