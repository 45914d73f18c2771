"""Our attacks beside AutoAttack and upstream ART, on the same model and images."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from mmengine.device import get_device

from fgreg_plugin import Checkpoint, PixelModel
from fgreg_plugin.attacks.ball import parse_eps
from fgreg_plugin.robustness.subset_sampler import SubsetSampler
from fgreg_plugin.training.experiment import Experiment

from .attack_models import PUBLISHED_MODELS, RECIPES, load_published, load_trained
from .attack_speed import Case, compare_with_art, compare_with_autoattack
from .protocols import compare_protocols

DEFAULT_MODELS = [*PUBLISHED_MODELS, 'nfgsm_lenet', 'pgd_mlp', 'acad_1_epoch']


def load_cases(args: argparse.Namespace) -> Iterator[Case]:
    for name in args.models:
        if name in PUBLISHED_MODELS and args.published:
            model, images, labels, eps = load_published(name, args.published)
        elif name in RECIPES and args.fmnist:
            model, images, labels, eps = load_trained(name, args.fmnist, args.work_dir)
        else:
            print(
                f'{name}: skipped, since it needs --{"fmnist" if name in RECIPES else "published"}'
            )
            continue
        images, labels = (values[: args.images].to(get_device()) for values in (images, labels))
        yield Case(name, model.to(images.device).eval(), images, labels, args.eps or eps)


def load_checkpoint_case(args: argparse.Namespace) -> Case:
    options = dict(data_root=args.data_root, work_dir=str(args.work_dir))
    options['cfg_options'] = {'log_level': 'ERROR'}
    runner = Experiment.for_test(Checkpoint(args.checkpoint), args.config, **options).build_runner()
    runner.load_checkpoint(args.checkpoint)
    model, dataset = PixelModel(runner.model, raw=True).eval(), runner.test_dataloader.dataset
    items = [dataset[index] for index in SubsetSampler(len(dataset), None, 0).draw_ids(args.images)]
    images = model.convert_pipeline_output(torch.stack([item['inputs'] for item in items])).to(
        get_device()
    )
    labels = torch.cat([item['data_samples'].gt_label for item in items]).to(images.device)
    return Case(Path(args.config).stem, model, images, labels, args.eps or 0.5 / 255)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--fmnist', type=Path, metavar='DIR', help='the four official .gz files')
    parser.add_argument('--published', type=Path, metavar='DIR', help='see attack_models.py')
    parser.add_argument('--checkpoint', help='time this model instead; needs --config')
    parser.add_argument('--config')
    parser.add_argument('--data-root')
    models, peers = [*PUBLISHED_MODELS, *RECIPES], ['autoattack', 'art', 'protocols']
    parser.add_argument('--models', nargs='+', choices=models, default=DEFAULT_MODELS)
    parser.add_argument('--peers', nargs='+', choices=peers, default=['autoattack'])
    parser.add_argument('--images', type=int, default=128)
    parser.add_argument('--eps', type=parse_eps, help='the radius for the AutoAttack comparison')
    parser.add_argument(
        '--work-dir',
        type=Path,
        default='work_dirs/benchmark',
        help="keeps the trained models, and AutoAttack's results and times",
    )


def run(args: argparse.Namespace) -> None:
    if args.checkpoint and not args.config:
        raise SystemExit('--checkpoint needs --config')
    args.work_dir.mkdir(parents=True, exist_ok=True)
    comparisons = {
        'autoattack': partial(compare_with_autoattack, cache_dir=args.work_dir),
        'art': compare_with_art,
        'protocols': compare_protocols,
    }
    for case in [load_checkpoint_case(args)] if args.checkpoint else load_cases(args):
        for peer in args.peers:
            for line in comparisons[peer](case):
                print(f'{case.name}: {line}', flush=True)
