import csv
from copy import deepcopy

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from fgreg_plugin.cli import main

CLASSES = ('10', '<b>x', '=1+1', 'é 山雀')
LOAD, PACK = dict(type='LoadImageFromFile'), dict(type='PackInputs')
PIPELINE = [LOAD, dict(type='ResizeEdge', scale=18), dict(type='CenterCrop', crop_size=16), PACK]


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def read_csv(path):
    with open(path, encoding='utf-8-sig', newline='') as file:
        return list(csv.DictReader(file))


def save_untrained(path, *, dataset='CustomDataset', pipeline=PIPELINE, to_rgb=True, **parts):
    """Save a random classifier of four classes as MMEngine would, and return it."""
    model = dict(
        type='ImageClassifier',
        backbone=dict(type='CompactResNet', widths=(8,), depths=(1,)),
        neck=dict(type='GlobalAveragePooling'),
        head=dict(type='LinearClsHead', num_classes=4, in_channels=8),
        data_preprocessor=dict(mean=[120, 110, 100], std=[50, 55, 60], to_rgb=to_rgb),
    )
    model |= parts
    classifier = MODELS.build(deepcopy(model)).eval()
    loader = dict(dataset=dict(type=dataset, pipeline=pipeline))
    text = Config(dict(model=model, test_dataloader=loader), format_python_code=False).pretty_text
    torch.save({'meta': {'cfg': text}, 'state_dict': classifier.state_dict()}, path)
    return classifier


def save_edited(source, path, settings=(), text=''):
    """A copy of a checkpoint whose config has other settings, and `text` at its end."""
    checkpoint = torch.load(source, weights_only=False)
    cfg = Config(Config.fromstring(checkpoint['meta']['cfg'], '.py').to_dict())
    cfg.merge_from_dict(dict(settings))
    lines = (f'{key} = {value!r}\n' for key, value in cfg.to_dict().items())
    checkpoint['meta']['cfg'] = ''.join(lines) + text
    torch.save(checkpoint, path)
    return path
