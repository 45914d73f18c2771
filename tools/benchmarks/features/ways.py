"""Each feature, with the ways to reach it. Every way starts from files."""

import gc
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS, init_default_scope
from mmpretrain.registry import DATASETS

from fgreg_plugin import cli, evaluate_robustness, load, predict
from fgreg_plugin.attacks.search import AttackBatch
from fgreg_plugin.datasets.fast.cache import load_cached_images
from fgreg_plugin.datasets.image_identity import hash_images
from fgreg_plugin.explain import Explainer
from fgreg_plugin.robustness.art_measurements import ArtFactory
from fgreg_plugin.robustness.config import RobustnessConfig

from ..attack_speed import Case
from . import peers
from .job import BATCH_SIZE, Job
from .peers import ATTACKED, TINY_EPS, load_attack_inputs

Way = Callable[[Job], Any]
FIRST_IMAGES = {'test_dataloader.dataset.indices': ATTACKED}
RELIABLE, PAPER = dict(eps=TINY_EPS, checks=False), dict(protocol='paper')
TINY_RUN = (
    'train_cfg.max_epochs=1 train_dataloader.dataset.indices=64 test_dataloader.dataset.indices=64 '
    'val_dataloader.dataset.indices=64'
)


def _make_command(line: str) -> Way:
    def run(job: Job) -> None:
        gc.freeze()  # as the launcher does after its imports
        if cli.main([word.format(job=job) for word in line.split()]):
            raise RuntimeError(f'fgreg {line} failed')

    return run


def _make_attack_command(options: str) -> Way:
    first = f'test_dataloader.dataset.indices={ATTACKED}'
    return _make_command(f'robustness {{job.checkpoint}} {options} --cfg-options {first}')


def _build_runner(job: Job, options: dict) -> Any:
    """As MMPretrain's own scripts build it."""
    cfg = Config.fromfile(job.config)
    cfg.merge_from_dict({'work_dir': '.', **options})
    return RUNNERS.build(cfg)


def _test(job: Job, options: dict | None = None) -> dict:
    return _build_runner(job, {'load_from': job.checkpoint, **(options or {})}).test()


def _attack_metric(job: Job, settings: dict) -> None:
    figures = _test(job, {'test_evaluator': [dict(type='Robustness', **settings)], **FIRST_IMAGES})
    assert figures['robustness/reliable' if settings is RELIABLE else 'robustness/clean'] == 100


def _run_paper_pgd(job: Job) -> None:
    model, images, labels = load_attack_inputs(job)
    target = Case('', model, images, labels, TINY_EPS).create_target()
    attack = ArtFactory(target, RobustnessConfig(), 'paper').create_pgd(TINY_EPS)
    logits = target.raw_model.compute_logits(images)
    batch = AttackBatch(images, labels, logits, torch.arange(len(images)))
    target.raw_model.predict(attack.run(batch))


def _run_explainer(job: Job) -> None:
    model = load(job.checkpoint)
    explainer = Explainer(model, model.preprocess(job.photos[0])[None])
    for paths in np.reshape(job.photos, (-1, BATCH_SIZE)):
        explainer(torch.stack([model.preprocess(path) for path in paths]))


def _fill_cache(job: Job) -> None:
    init_default_scope('mmpretrain')
    dataset = DATASETS.build(Config.fromfile(job.config).train_dataloader.dataset)
    load_cached_images(dataset, dataset.pipeline.transforms[:2], limit_gb=1)


def _make_import(code: str) -> Way:
    return lambda job: subprocess.run([sys.executable, '-W', 'ignore', '-c', code], check=True)


FEATURES: dict[str, dict[str, Way]] = {
    'train': {
        'config': lambda job: _build_runner(job, {}).train(),
        'command': _make_command('train {job.config}'),
        'MMPretrain': peers.train,
    },
    'test': {
        'config': _test,
        'command': _make_command('test {job.checkpoint} --report report'),
        'MMPretrain': peers.test,
    },
    'load': {'Python': lambda job: load(job.checkpoint), 'get_model': peers.get_model},
    'predict': {
        'command': _make_command('predict {job.checkpoint} {job.folder}/photos --out out.csv'),
        'Python': lambda job: list(predict(load(job.checkpoint), job.photos)),
        'inferencer': peers.run_inferencer,
    },
    'export': {
        'command': _make_command('export {job.checkpoint} --out out'),
        'torch.onnx': peers.export_onnx,
    },
    'reliable': {
        'config': partial(_attack_metric, settings=RELIABLE),
        'command': _make_attack_command(f'--eps {TINY_EPS} --no-checks'),
        'Python': lambda job: evaluate_robustness(*load_attack_inputs(job), **RELIABLE),
        'pyautoattack': peers.run_apgd,
    },
    'paper': {
        'config': partial(_attack_metric, settings=PAPER),
        'command': _make_attack_command('--protocol paper'),
        'Python': lambda job: evaluate_robustness(*load_attack_inputs(job), **PAPER),
    },
    'pgd': {'Python': _run_paper_pgd, 'ART': peers.run_art_pgd},
    'explain': {
        'command': _make_command('explain {job.checkpoint} {job.folder}/photos'),
        'Python': _run_explainer,
        'pytorch-grad-cam': peers.run_grad_cam,
    },
    'plot': {'command': _make_command('plot {job.folder}/logs --out curves.png')},
    'compare': {
        'command': _make_command(
            f'compare plain_digits --seeds {{job.scale}} --no-robustness --cfg-options {TINY_RUN}'
        )
    },
    'check': {'Python': lambda job: hash_images(job.photos), 'Pillow': peers.decode_with_pillow},
    'cache': {'Python': _fill_cache, 'one pass of the pipeline': peers.run_pipeline},
    'start-up': {
        'Python': _make_import('import fgreg_plugin'),
        'MMPretrain': _make_import('import mmpretrain.datasets, mmpretrain.models'),
    },
}
