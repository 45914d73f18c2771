"""Backbone weights from a file, and head weights carried over to other classes."""

import pytest
import timm
import torch
from mmpretrain.registry import MODELS
from safetensors.torch import save_file
from torch import nn

from fgreg_plugin.errors import CheckpointError
from fgreg_plugin.models import (
    TimmEncoder,
    TimmFeatures,
    load_backbone_weights,
    set_backbone_weights,
    transfer_head_weights,
)
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config


def save_weights(module, path, prefix=''):
    weights = {prefix + key: value for key, value in module.state_dict().items()}
    if path.suffix == '.safetensors':
        save_file(weights, path)
    else:
        head = {'head.fc.weight': torch.ones(1)}
        torch.save({'state_dict': weights | head} if prefix else weights, path)
    return str(path)


@pytest.mark.parametrize('backbone_class', [TimmEncoder, TimmFeatures])
@pytest.mark.parametrize('name', ['test_convnext', 'test_vit'])
@pytest.mark.parametrize(
    ('file_name', 'prefix'),
    [
        ('w.pth', ''),
        ('w.safetensors', ''),
        ('w.pth', 'backbone.'),
        ('w.pth', 'backbone.timm_model.'),
    ],
)
def test_timm_backbone_loads_a_file(backbone_class, name, file_name, prefix, tmp_path):
    source = timm.create_model(name)
    file = save_weights(source, tmp_path / file_name, prefix)
    overlay = dict(pretrained=True, pretrained_cfg_overlay=dict(file=file))
    expected = {weight.sum().item() for weight in source.parameters()}
    for options in (dict(pretrained=file), overlay):
        backbone = backbone_class(name, **options)
        backbone.init_weights()
        assert {weight.sum().item() for weight in backbone.parameters()} <= expected


def test_timm_backbone_adapts_the_input_channels_and_size(tmp_path):
    source = timm.create_model('test_vit')
    backbone = TimmEncoder('test_vit', img_size=32, in_chans=1)
    load_backbone_weights(backbone, save_weights(source, tmp_path / 'w.pth', 'backbone.'))
    expected = source.patch_embed.proj.weight.sum(1, keepdim=True)
    torch.testing.assert_close(backbone.timm_model.patch_embed.proj.weight, expected)


def test_native_resnet_loads_timms_keys(tmp_path):
    source, backbone = timm.create_model('resnet18'), MODELS.build(dict(type='ResNet', depth=18))
    load_backbone_weights(backbone, save_weights(source, tmp_path / 'w.pth'))
    assert torch.equal(backbone.layer4[1].conv2.weight, source.layer4[1].conv2.weight)


@pytest.mark.parametrize(
    ('source_options', 'message'),
    [
        (None, 'do not exist'),
        (dict(model_name='test_convnext'), 'lacks .* parameter tensors'),
        (dict(model_name='test_resnet', layers=(2, 1, 1, 1)), 'deeper network'),
        (dict(model_name='test_resnet', channels=(16, 48, 48, 96)), 'size mismatch'),
    ],
)
def test_weights_that_cannot_be_loaded_raise(source_options, message, tmp_path):
    if source_options:
        save_weights(timm.create_model(**source_options), tmp_path / 'w.pth')
    with pytest.raises(CheckpointError, match=message):
        TimmFeatures('test_resnet', str(tmp_path / 'w.pth')).init_weights()


def test_any_backbone_starts_from_the_file_but_resumes_from_its_checkpoint(tmp_path):
    config = make_tiny_config(
        'plain_digits', tmp_path / 'run', **{'optim_wrapper.optimizer.lr': 0.0}
    )
    source = MODELS.build(config.model.backbone)
    set_backbone_weights(config, save_weights(source, tmp_path / 'w.safetensors', 'backbone.'))
    assert torch.equal(build_runner(config).train().backbone.stem[0].weight, source.stem[0].weight)
    (tmp_path / 'w.safetensors').unlink()
    config.resume, config.train_cfg.max_epochs = True, 3
    assert torch.equal(build_runner(config).train().backbone.stem[0].weight, source.stem[0].weight)


def test_pretrained_init_cfg_with_a_wrong_prefix_raises(tmp_path):
    config = make_tiny_config('plain_digits', tmp_path / 'run')
    file = save_weights(MODELS.build(config.model.backbone), tmp_path / 'w.pth', 'backbone.')
    config.model.backbone.init_cfg = dict(type='Pretrained', checkpoint=file)
    with pytest.raises(CheckpointError, match='Correct its prefix'):
        build_runner(config).train()
    config.model.backbone.init_cfg.prefix = 'backbone'
    build_runner(config).train()


def make_model(head, class_count):
    return nn.ModuleDict({'head': MODELS.build(head | dict(num_classes=class_count))}).eval()


HEADS = [
    dict(type='LinearClsHead', in_channels=48),
    dict(type='ACADClsHead', in_channels=48),  # its hidden width equals the class count
    dict(type='SPSMidLevelHead', in_channels=(3, 48), num_mid_branches=2),
    dict(type='SPSMidLevelHead', in_channels=(3, 48), acad={}),
]


@pytest.mark.parametrize('head', HEADS)
@pytest.mark.parametrize(
    'classes', [['wren', 'auk', 'crêpe'], ['new', 'wren', 'crêpe', 'x', 'auk']]
)
def test_known_classes_keep_their_logits(head, classes):
    saved_classes = ['auk', 'cre\u0302pe', 'wren']
    saved, model = make_model(head, 3), make_model(head, len(classes))
    feats = torch.rand(4, 3, 2, 2), torch.rand(4, 48)
    model.load_state_dict(transfer_head_weights(saved.state_dict(), saved_classes, model, classes))
    labels = [classes.index(name) for name in ('auk', 'crêpe', 'wren')]
    logits = model.head(feats)
    torch.testing.assert_close(logits[:, labels], saved.head(feats))
    assert len(set(logits[0].tolist())) == len(classes)


@pytest.mark.parametrize('saved_head', [HEADS[0], HEADS[1] | dict(in_channels=32)])
def test_head_of_another_type_or_width_is_not_transferred(saved_head):
    model, saved_state = make_model(HEADS[1], 3), make_model(saved_head, 3).state_dict()
    for saved_classes in (None, 'abc', 'cba'):
        state = transfer_head_weights(saved_state, saved_classes, model, 'abc')
        torch.testing.assert_close(state, model.state_dict())
