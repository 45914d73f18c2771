import re
from importlib import import_module

import numpy as np
import pytest
import torch
from mmengine import Config, registry
from mmengine.evaluator import Evaluator
from mmpretrain import registry as mmpretrain_registry
from mmpretrain.registry import TRANSFORMS

from ..helpers import ROOT

SAMPLES = [{'pred_score': torch.tensor([0.1, 0.2, 0.7]), 'gt_label': torch.tensor([2])}]


def test_accuracy_omits_large_topk_only_with_dataset_meta():
    evaluator = Evaluator(dict(type='Accuracy', topk=(1, 5)))
    evaluator.process(SAMPLES)
    with pytest.raises(ValueError, match='Top-5 accuracy is unavailable'):
        evaluator.evaluate(1)
    evaluator.dataset_meta = {}
    assert evaluator.evaluate(1) == {'accuracy/top1': 100}


def test_color_jitter_accepts_negative_hue():
    transform = TRANSFORMS.build(dict(type='ColorJitter', hue=(-0.2, -0.1), backend='cv2'))
    red = np.full((2, 2, 3), (0, 0, 255), np.uint8)
    assert (transform({'img': red.copy()})['img'] != red).any()


def test_dumped_config_keeps_braces_and_follows_changes(tmp_path):
    config = Config({'classes': ['{{fileDirname}}']})
    for epoch_count in (1, 2):
        config.epoch_count = epoch_count
        config.dump(tmp_path / 'config.py')
        assert Config.fromfile(tmp_path / 'config.py').to_dict() == config.to_dict()


def test_base_config_resolves_mmpretrain_prefix(tmp_path):
    (tmp_path / 'config.py').write_text("_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'")
    assert Config.fromfile(tmp_path / 'config.py').model.backbone.depth == 18


def test_docs_list_every_replaced_registry_entry():
    modules = ('mmengine.hooks', 'mmengine.optim', 'mmengine.runner', 'mmengine.model')
    modules += ('mmcv.transforms', 'mmpretrain.datasets', 'mmpretrain.models')
    modules += ('mmpretrain.engine', 'mmpretrain.evaluation')
    upstream_names = {name for module in modules for name in dir(import_module(module))}
    replaced_names = {
        name
        for module in (registry, mmpretrain_registry)
        for candidate in vars(module).values()
        if isinstance(candidate, registry.Registry)
        for name, entry in candidate.module_dict.items()
        if name in upstream_names and entry.__module__.startswith('fgreg_plugin')
    }
    page = (ROOT / 'docs' / 'host.md').read_text('utf-8')
    documented_names = set(re.findall(r'^\| `(\w+)` \(registered\)', page, re.M))
    assert replaced_names | {'ColorJitter'} == documented_names  # the fork's needs no patch
