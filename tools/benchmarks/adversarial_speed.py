"""Times an epoch of adversarial training beside a plain one, and PGD's beside ART's trainer."""

import argparse
import time

import torch
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS, MODELS, OPTIMIZERS

from fgreg_plugin import PixelModel
from fgreg_plugin.attacks.ball import parse_eps
from fgreg_plugin.training.config_files import read_config

from .train_runs import run_in_subprocess, time_runner

STEPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help='one with a plain head, which ART can train too')
    parser.add_argument('--data-root', required=True)
    parser.add_argument('--eps', type=parse_eps, default=0.03)
    parser.add_argument('--images', type=int, default=2048, help='in an epoch')
    parser.add_argument('--pgd-images', type=int, default=512, help="in PGD's epoch")


def _make_config(args: argparse.Namespace, images: int, **adversarial: object) -> Config:
    cfg = read_config(args.config)
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = cfg.default_hooks.checkpoint = None
    cfg.log_level, cfg.train_cfg.max_epochs, cfg.train_dataloader.num_workers = 'ERROR', 2, 0
    cfg.train_dataloader.dataset.update(data_root=args.data_root, indices=images)
    if adversarial:
        cfg.default_hooks.adversarial = dict(type='AdversarialHook', eps=args.eps, **adversarial)
    return cfg


def _time_per_image(cfg: Config) -> float:
    timing = time_runner(cfg)
    return timing.epoch / timing.images


def _time_art_per_image(cfg: Config, eps: float) -> float:
    """ART gets its images decoded and augmented already."""
    init_default_scope('mmpretrain')
    torch.backends.cudnn.benchmark = True
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    cfg.model.head.num_classes = classes = len(dataset.CLASSES)
    model = PixelModel(MODELS.build(cfg.model | dict(data_preprocessor=cfg.data_preprocessor)))
    images = model.convert_pipeline_output(
        torch.stack([dataset[i]['inputs'] for i in range(len(dataset))])
    )
    optimizer = OPTIMIZERS.build(cfg.optim_wrapper.optimizer | dict(params=model.parameters()))
    estimator = PyTorchClassifier(
        model.to(get_device()),
        torch.nn.CrossEntropyLoss(),
        images.shape[1:],
        classes,
        optimizer,
        clip_values=(0, 1),
    )
    size = cfg.train_dataloader.batch_size
    trainer = AdversarialTrainerMadryPGD(estimator, 1, size, eps, eps / 4, max_iter=STEPS)
    trainer.attack.set_params(batch_size=size)  # or it would attack 32 images at a time
    data = images.numpy(), dataset.get_gt_labels()
    trainer.fit(*(values[:size] for values in data))  # loads the kernels
    start = time.perf_counter()
    trainer.fit(*data)
    return (time.perf_counter() - start) / len(dataset)


def run(args: argparse.Namespace) -> None:
    def measure(name: str, *call: object) -> float:
        seconds = run_in_subprocess(*call)
        print(f'{name}: {1 / seconds:.1f} images/s', flush=True)
        return seconds

    plain = measure('Plain', _time_per_image, _make_config(args, args.images))
    for name, held_out in (('N-FGSM', 0), ('N-FGSM with the probe', None)):
        cfg = _make_config(args, args.images, held_out=held_out)
        print(f'  {measure(name, _time_per_image, cfg) / plain:.2f} times the cost')
    cfg = _make_config(args, args.pgd_images, method='pgd', steps=STEPS, held_out=0)
    ours = measure(f'PGD-{STEPS}', _time_per_image, cfg)
    theirs = measure("ART's trainer", _time_art_per_image, cfg, args.eps)
    print(f'  ours is {theirs / ours:.2f} times as fast')
