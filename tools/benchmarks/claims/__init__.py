"""Trains ACAD, SPS and their baselines to convergence, and tabulates them beside the papers."""

import argparse
import json
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from mmengine.logging import MMLogger
from mmpretrain.registry import DATASETS

from fgreg_plugin.files import write_atomically
from fgreg_plugin.studies.run import compute_fingerprint

from .features import extract_features
from .runs import ACAD_METHODS, RECIPES, SPS_NOISE, execute_run
from .tables import format_report
from .training import Split

FMNIST_COUNTS = {'train': 1000, 'test': 2000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--digits', action='store_true', help="scikit-learn's digits")
    parser.add_argument('--fmnist', help="the directory of Fashion-MNIST's files")
    parser.add_argument(
        '--photographs',
        type=Path,
        nargs='+',
        default=[],
        help='directories with class directories under train/ and test/',
    )
    parser.add_argument('--seeds', type=int, default=3)
    parser.add_argument('--epoch-factor', type=float, default=1, help='scales every schedule')
    parser.add_argument(
        '--work-dir', type=Path, default=Path('work_dirs/claims'), help='finished runs are reused'
    )


def load_images(dataset_type: str, split: str, count: int | None = None, **options: str) -> Split:
    """Load the first `count` images of a registered grayscale dataset, in [0, 1]."""
    items = DATASETS.build(dict(type=dataset_type, split=split, lazy_init=True, **options))
    items = items.load_data_list()[:count]
    images = torch.from_numpy(np.stack([item['img'] for item in items]))
    return Split(images[:, None] / 255, torch.tensor([item['gt_label'] for item in items]))


def load_features(directory: Path, work_dir: Path) -> list[Split]:
    """Load the cached stages of the training and test images, and compute them if necessary."""
    path = work_dir / directory.name / 'features.pt'
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([extract_features(directory / split) for split in ('train', 'test')], path)
    return [Split((mid, pooled), labels) for mid, pooled, labels in torch.load(path)]


def run(args: argparse.Namespace) -> None:
    MMLogger.get_current_instance().setLevel('WARNING')  # or it lists each initialized weight
    datasets = {}
    if args.digits:
        datasets['digits'] = [load_images('Digits', split) for split in ('train', 'test')]
    if args.fmnist:
        datasets['fmnist'] = [
            load_images('FashionMNIST', split, count, data_root=args.fmnist)
            for split, count in FMNIST_COUNTS.items()
        ]
    datasets |= {path.name: load_features(path, args.work_dir) for path in args.photographs}
    results: dict[str, dict[str, list[dict]]] = defaultdict(lambda: defaultdict(list))
    for seed, (name, splits) in product(range(args.seeds), datasets.items()):
        recipe = RECIPES.get(name, RECIPES['photographs'])
        epochs = max(round(recipe.training['epochs'] * args.epoch_factor), 1)
        recipe = recipe._replace(training=recipe.training | {'epochs': epochs})
        key = compute_fingerprint([recipe, [len(split.labels) for split in splits]])
        for method in ACAD_METHODS if recipe.eps else (*ACAD_METHODS, *SPS_NOISE):
            path = args.work_dir / name / f'{method}-{key}-seed{seed}.json'
            if not path.exists():
                print(f'{name}: {method}, seed {seed}', flush=True)
                start_time = time.process_time()
                result = execute_run(method, seed, recipe, *splits)
                result['cpu_seconds'] = time.process_time() - start_time
                write_atomically(path, json.dumps(result, indent=1).encode())
            results[name][method].append(json.loads(path.read_bytes()))
    print(format_report(results))
