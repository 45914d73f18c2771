import pytest
import timm
import torch
from mmpretrain.registry import MODELS

from fgreg_plugin import ACADClsHead, SPSMidLevelHead, UsageError
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_data_samples, make_tiny_config


def make_timm_config(name, **options):
    return dict(type='TimmFeatures', model_name=name, out_indices=(-2, -1), **options)


def make_upstream_timm_config(name, **options):
    return make_timm_config(name, features_only=True, **options) | {'type': 'TIMMBackbone'}


SWIN = 'swin_tiny_patch4_window7_224'
LAST_TWO = {'out_indices': (2, 3)}
CONVNEXT = dict(type='ConvNeXt', arch='atto', **LAST_TWO)
VIT = dict(type='VisionTransformer', arch='deit-tiny', img_size=96, out_indices=[-2, -1])
BACKBONES = {
    'timm resnet18': (make_timm_config('resnet18'), (256, 512)),
    'timm resnet50': (make_timm_config('resnet50'), (1024, 2048)),
    'timm densenet121': (make_timm_config('densenet121'), (1024, 1024)),
    'timm inception_v3': (make_timm_config('inception_v3'), (768, 2048)),
    'timm convnext': (make_timm_config('convnext_atto'), (160, 320)),
    'timm swin': (make_timm_config(SWIN, img_size=96), (384, 768)),
    'timm vit': (make_timm_config('vit_tiny_patch16_224', img_size=96), (192, 192)),
    'TIMMBackbone swin': (make_upstream_timm_config(SWIN, img_size=96), (384, 768)),
    'resnet18': (dict(type='ResNet', depth=18, **LAST_TWO), (256, 512)),
    'resnet50': (dict(type='ResNet', depth=50, **LAST_TWO), (1024, 2048)),
    'densenet121': (dict(type='DenseNet', arch='121', **LAST_TWO), (512, 1024)),
    'convnext': (CONVNEXT | {'gap_before_final_norm': False}, (160, 320)),
    'swin': (
        dict(type='SwinTransformer', img_size=96, pad_small_map=True, **LAST_TWO),
        (384, 768),
    ),
    'vit': (VIT | {'out_type': 'featmap'}, (192, 192)),
}


def run_backbone(backbone):
    return MODELS.build(backbone)(torch.rand(2, 3, 96, 96))


@pytest.mark.parametrize('name', BACKBONES)
def test_both_heads_train_and_predict(name):
    config, channels = BACKBONES[name]
    layout = 'NHWC' if config['type'] == 'TIMMBackbone' else 'NCHW'
    backbone = MODELS.build(config)
    heads = [
        ACADClsHead(3, channels[1], layout=layout),
        SPSMidLevelHead(3, channels, layout=layout),
    ]
    feats = backbone(torch.rand(2, 3, 96, 96))
    sum(sum(head.loss(feats, make_data_samples([0, 2])).values()) for head in heads).backward()
    for module in (backbone, *heads):
        trainable = [p for p in module.parameters() if p.requires_grad]
        assert all(p.grad is not None and p.grad.isfinite().all() for p in trainable)
    for head in heads:
        assert [sample.pred_score.shape for sample in head.eval().predict(feats)] == [(3,), (3,)]


@pytest.mark.parametrize(
    ('backbone', 'channels', 'advice'),
    [
        (make_upstream_timm_config(SWIN, img_size=96), (384, 768), "layout='NHWC'"),
        (dict(type='InceptionV3'), (768, 2048), 'add_head'),
        (CONVNEXT, (160, 320), 'gap_before_final_norm=False'),
        (VIT, (192, 192), "out_type='featmap'"),
        (VIT | {'out_type': 'raw'}, (192, 192), "out_type='featmap'"),
        (dict(type='ResNet', depth=18), (256, 512), 'out_indices'),
        (
            make_upstream_timm_config('resnet18') | LAST_TWO,
            (256, 512),
            r'in_channels\[0\] to 128.*out_indices',
        ),
    ],
)
def test_mismatched_feature_error_names_the_setting(backbone, channels, advice):
    with pytest.raises(UsageError, match=advice):
        SPSMidLevelHead(3, channels)(run_backbone(backbone))


def test_pooling_neck_error_names_the_neck():
    with pytest.raises(UsageError, match='neck=None'):
        SPSMidLevelHead(3, (6, 8))((torch.rand(2, 6), torch.rand(2, 8)))
    pooled_swin = MODELS.build(dict(type='GlobalAveragePooling'))((torch.rand(2, 7, 7, 768),))
    with pytest.raises(UsageError, match='neck=None'):
        ACADClsHead(3, 768)(pooled_swin)


def test_compact_resnet_has_the_published_parameter_count():
    backbone = MODELS.build(dict(type='CompactResNet', out_indices=range(5)))
    assert sum(p.numel() for p in backbone.parameters()) + 513 * 10 == 11_437_130
    assert [stage.shape[-1] for stage in backbone(torch.rand(2, 3, 32, 32))] == [32, 16, 8, 4, 2]


@pytest.mark.parametrize('make_config', [make_timm_config, make_upstream_timm_config])
def test_classifier_init_cfg_keeps_pretrained_weights(make_config, tmp_path, monkeypatch):
    create_model = timm.create_model

    def create_offline_model(*args, pretrained, **kwargs):
        model = create_model(*args, pretrained=False, **kwargs)
        torch.nn.init.constant_(model.conv1.weight, 0.125 if pretrained else 0)
        return model

    monkeypatch.setattr(timm, 'create_model', create_offline_model)
    cfg = make_tiny_config('plain_digits', tmp_path, **{'optim_wrapper.optimizer.lr': 0.0})
    cfg.model.backbone = make_config('resnet10t', pretrained=True, in_channels=1, stem_type='')
    cfg.model.head.in_channels = 512
    cfg.model.init_cfg = dict(type='TruncNormal', layer=['Conv2d', 'Linear'])
    assert (build_runner(cfg).train().backbone.timm_model.conv1.weight == 0.125).all()
