"""The same jobs, as they would be done without this plugin."""

from typing import Any

import mmcv
import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain import apis
from mmpretrain.registry import DATASETS, TRANSFORMS
from PIL import Image
from pyautoattack.autopgd_base import APGDAttack
from pytorch_grad_cam import GradCAM

from fgreg_plugin import load
from fgreg_plugin.attacks.cascade import TYPICAL_PASSES
from fgreg_plugin.patches import configs

from .job import BATCH_SIZE, Job

ATTACKED = 2
TINY_EPS = 1e-7  # which every image resists: the most work


def load_attack_inputs(job: Job) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, its first inputs and its answers."""
    model = load(job.checkpoint)
    images = torch.stack([model.preprocess(path) for path in job.photos[:ATTACKED]])
    with torch.no_grad():
        return model, images, model(images).argmax(1)


def _make_stock_config(job: Job) -> Config:
    """Also puts back what importing the plugin replaced, in this process."""
    Config.pretty_text = property(configs.format_config_upstream)
    TRANSFORMS.register_module(module=mmcv.transforms.LoadImageFromFile, force=True)
    apis.image_classification.imread = mmcv.imread
    init_default_scope('mmpretrain')
    cfg = Config.fromfile(job.config)
    del cfg.default_hooks.diagnostics
    cfg.work_dir = '.'
    return cfg


def train(job: Job) -> None:
    Runner.from_cfg(_make_stock_config(job)).train()


def test(job: Job) -> None:
    cfg = _make_stock_config(job)
    cfg.load_from = job.checkpoint
    Runner.from_cfg(cfg).test()


def get_model(job: Job) -> Any:
    return apis.get_model(_make_stock_config(job), job.checkpoint)


def run_inferencer(job: Job) -> None:
    apis.ImageClassificationInferencer(get_model(job))(job.photos, batch_size=BATCH_SIZE)


def export_onnx(job: Job) -> None:
    model = load(job.checkpoint)
    images, shapes = torch.rand(2, *model.input_shape), [{0: torch.export.Dim('batch')}]
    torch.onnx.export(model, (images,), 'model.onnx', dynamic_shapes=shapes, dynamo=True)


def run_apgd(job: Job) -> None:
    """As many steps as the reliable protocol takes. All of AutoAttack takes 25 times as many."""
    model, images, labels = load_attack_inputs(job)
    APGDAttack(model, n_iter=TYPICAL_PASSES, eps=TINY_EPS, device='cpu').perturb(images, labels)


def run_art_pgd(job: Job) -> None:
    model, images, _ = load_attack_inputs(job)
    loss, shape = torch.nn.CrossEntropyLoss(), model.input_shape
    classifier = PyTorchClassifier(model, loss, shape, job.classes, clip_values=(0, 1))
    options: dict[str, Any] = dict(max_iter=10, num_random_init=1, verbose=False)
    attack = ProjectedGradientDescent(classifier, eps=TINY_EPS, eps_step=TINY_EPS / 10, **options)
    classifier.predict(attack.generate(images.numpy()))


def run_grad_cam(job: Job) -> None:
    model = load(job.checkpoint)
    *_, last_stage = model.classifier.backbone.timm_model.children()
    cam = GradCAM(model, [last_stage[-1]])
    for paths in np.reshape(job.photos, (-1, BATCH_SIZE)):
        cam(torch.stack([model.preprocess(path) for path in paths]), targets=None)


def decode_with_pillow(job: Job) -> None:
    for path in job.photos:
        Image.open(path).load()


def run_pipeline(job: Job) -> None:
    dataset = DATASETS.build(_make_stock_config(job).train_dataloader.dataset)
    for index in range(len(dataset)):
        dataset[index]
