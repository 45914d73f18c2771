"""`add_head`, and what `FGRegRunner` does with a head that is only named or is written by hand."""

import runpy
from copy import deepcopy
from functools import cache

import mmpretrain
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmpretrain.registry import MODELS
from torch import nn

import fgreg_plugin
from fgreg_plugin import SPSMidLevelHead, UsageError
from fgreg_plugin.models import add_head, complete_head
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import build_runner

from ..helpers import ROOT, build_stock_runner, make_data_samples, make_tiny_config

SWEEP = runpy.run_path(str(ROOT / 'tools' / 'sweep_heads.py'))
TINY_VIT = dict(embed_dims=24, num_layers=3, num_heads=2, feedforward_channels=16)


@cache
def _read_upstream_config(name):
    return Config.fromfile(SWEEP['CONFIG_ROOT'] / f'{name}.py', format_python_code=False)


def read_upstream_config(name, **options):
    config = SWEEP['resize_config'](_read_upstream_config(name), 96)
    config.model.backbone.update(options)
    return config


def make_config(backbone, size=32, **model):
    pipeline = [dict(type='Resize', scale=size)]
    head = dict(type='LinearClsHead', num_classes=3)
    model = dict(type='ImageClassifier', backbone=backbone, head=head) | model
    return Config(dict(model=model, train_dataloader=dict(dataset=dict(pipeline=pipeline))))


@MODELS.register_module()
class UserNet(nn.Module):
    """Three residual stages with 6, 10 and 14 channels, and several kinds of output."""

    class Stage(nn.Module):
        def __init__(self, in_channels, channels):
            super().__init__()
            self.expand = nn.Conv2d(in_channels, 20, 1)
            self.reduce = nn.Conv2d(20, channels, 3, stride=2, padding=1)
            self.residual = nn.Conv2d(channels, channels, 1)

        def forward(self, x):
            x = self.reduce(self.expand(x))
            return x + self.residual(x)

    def __init__(self, output):
        super().__init__()
        self.first, self.second, self.third = map(self.Stage, (3, 6, 10), (6, 10, 14))
        self.output, self.fc = output, nn.Linear(14, 3) if output == 'logits' else None

    def forward(self, images):
        x = self.third(self.second(self.first(images)).relu_())
        tokens = x.flatten(2).mT
        return {
            'map': lambda: x,
            'channels last': lambda: [x.permute(0, 2, 3, 1)],
            'tokens': lambda: (tokens,),
            'class token': lambda: (torch.cat([tokens.mean(1, keepdim=True), -tokens], 1),),
            'vector': lambda: x.mean((2, 3)),
            'dict': lambda: {'features': x},
            'logits': lambda: (self.fc(x.mean((2, 3))),),
        }[self.output]()


@pytest.mark.parametrize(
    'output', ['map', 'channels last', 'tokens', 'class token', 'vector', 'dict', 'logits']
)
def test_features_of_a_user_backbone_are_its_last_two_stages(output):
    config = add_head(make_config(dict(type='UserNet', output=output)), 'sps')
    model, images = MODELS.build(config.model), torch.randn(3, 3, 48, 32)
    backbone = model.backbone
    expected_mid = backbone.second(backbone.first(images))
    expected_high = backbone.third(expected_mid.relu()).mean((2, 3))
    features = deepcopy(model).head.select_features(deepcopy(model).extract_feat(images))
    torch.testing.assert_close(features, (expected_mid, expected_high))


@pytest.mark.parametrize(
    ('name', 'mid_path', 'channels'),
    [
        ('mobilenet_v2/mobilenet-v2_8xb32_in1k', 'backbone.layer5', (96, 1280)),
        ('efficientnet/efficientnet-b0_8xb32_in1k', 'backbone.layers.4', (112, 1280)),
        ('mobilevit/mobilevit-xxsmall_8xb128_in1k', 'backbone.layers.3', (64, 320)),
        ('deit/deit-tiny-distilled_4xb256_in1k', 'backbone.layers.10', (192, 384)),
        ('tinyvit/tinyvit-5m_8xb256_in1k', 'backbone.stages.2.blocks.5', (160, 320)),
    ],
)
def test_mid_layer_is_the_end_of_the_penultimate_stage(name, mid_path, channels):
    model = add_head(read_upstream_config(name), 'sps').model
    assert (model.mid_layer.path, model.head.in_channels) == (mid_path, channels)


@pytest.mark.parametrize(
    ('name', 'method', 'options'),
    [
        ('mobilenet_v3/mobilenet-v3-small-050_8xb128_in1k', 'acad', {}),
        ('convnext_v2/convnext-v2-atto_32xb32_in1k', 'acad+sps', {}),
        ('xcit/xcit-nano-12-p16_8xb128_in1k', 'sps', {}),
        ('lenet/lenet5_mnist', 'acad+sps', {}),
        ('mae/benchmarks/vit-base-p16_8xb128-coslr-100e_in1k', 'sps', {'arch': TINY_VIT}),
        (
            'mlp_mixer/mlp-mixer-base-p16_64xb64_in1k',
            'sps',
            {'arch': dict(embed_dims=40, num_layers=3, tokens_mlp_dims=8, channels_mlp_dims=8)},
        ),
        (
            'conformer/conformer-tiny-p16_8xb128_in1k',
            'sps',
            {'arch': dict(embed_dims=24, channel_ratio=1, num_heads=2, depths=6)},
        ),
        ('regnet/regnetx-400mf_8xb128_in1k', 'acad', {}),  # keeps its PreciseBNHook
        ('timm:test_mambaout', 'acad+sps', {}),
        ('timm:test_vit', 'sps', {}),
    ],
)
def test_sample_of_the_sweep_passes(name, method, options):
    is_timm = name.startswith('timm:')
    config = SWEEP['make_timm_config'](name[5:]) if is_timm else _read_upstream_config(name)
    config = deepcopy(config)
    config.model.backbone.update(options)
    record = SWEEP['run_case'](config, method, 64)
    assert record['outcome'] == 'passed', record


def test_result_is_a_plain_config_that_keeps_the_original_settings(tmp_path, capsys):
    name = 'convnext/convnext-tiny_32xb128_in1k'
    pretrained = dict(type='Pretrained', checkpoint='missing.pth', prefix='backbone')
    options = dict(arch='atto', init_cfg=pretrained)
    original = read_upstream_config(name, **options)
    before, random_state = original.to_dict(), torch.get_rng_state()
    add_head(original, 'acad+sps', num_classes=7).dump(tmp_path / 'config.py')
    assert original.to_dict() == before and torch.equal(torch.get_rng_state(), random_state)
    assert capsys.readouterr() == ('', '')

    config = Config.fromfile(tmp_path / 'config.py')
    assert [hook.type for hook in config.custom_hooks] == ['EMAHook', 'ACADHook']
    assert config.custom_imports.imports == ['fgreg_plugin']
    for key in ('backbone', 'train_cfg', 'init_cfg'):
        assert config.model[key] == original.model[key]
    model, plain = mmpretrain.get_model(config), MODELS.build(original.model)
    assert type(model.head.loss_module).__name__ == 'LabelSmoothLoss'
    assert model.backbone.state_dict().keys() == plain.backbone.state_dict().keys()
    assert model(torch.rand(1, 3, 64, 64)).shape == (1, 7)


def test_layer_wise_learning_rates_are_kept():
    name = 'mae/benchmarks/vit-base-p16_8xb128-coslr-100e_in1k'
    original, rates = read_upstream_config(name, arch=TINY_VIT), []
    for config in (original, add_head(original, 'sps')):
        wrapper = build_optim_wrapper(MODELS.build(config.model), config.optim_wrapper)
        groups = wrapper.optimizer.param_groups
        rates.append({g['param_name']: g['lr'] for g in groups if 'backbone' in g['param_name']})
    assert rates[0] == rates[1] and len(set(rates[0].values())) > 3


@pytest.mark.parametrize(
    'backbone',
    [
        dict(type='TimmFeatures', model_name='test_resnet', pretrained=True),
        dict(type='TimmEncoder', model_name='test_vit', img_size=32, pretrained=True),
    ],
)
def test_own_timm_backbones_return_both_stages_themselves(backbone):
    model = add_head(make_config(backbone), 'sps').model
    assert model.type == 'ImageClassifier' and model.backbone.pretrained
    assert MODELS.build(model)(torch.rand(2, 3, 32, 32)).shape == (2, 3)


def test_timm_classifier_is_converted():
    config = make_config(None)
    config.model = dict(type='TimmClassifier', model_name='test_resnet', num_classes=5)
    model = MODELS.build(add_head(config, 'acad+sps').model)
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 5)


@pytest.mark.parametrize(
    ('model', 'method', 'message'),
    [
        ({}, 'dropout', '`method` must be one of'),
        (dict(type='MAE'), 'acad', 'model is an ImageClassifier, got MAE'),
        (dict(head=dict(type='MultiLabelLinearClsHead')), 'acad', 'one label per image'),
        (dict(backbone=dict(type='UserNet', output='?')), 'sps', r'fails on .* \(3, 32, 32\)'),
    ],
)
def test_unsupported_config_is_rejected_in_one_line(model, method, message):
    config = make_config(dict(type='UserNet', output='map'))
    config.model.update(model)
    with pytest.raises(UsageError, match=message) as error:
        add_head(config, method)
    assert '\n' not in str(error.value)


@pytest.mark.parametrize(
    ('name', 'options', 'expected'),
    [
        ('mobilenet_v3/mobilenet-v3-small-050_8xb128_in1k', {}, 'backbone.layer12 (288'),
        ('levit/levit-128s_8xb256_in1k', {}, 'backbone.stages.2 (384'),
        ('inception_v3/inception-v3_8xb32_in1k', {}, 'the input of backbone.fc (2048'),
        (
            'vision_transformer/vit-base-p16_64xb64_in1k',
            {'arch': TINY_VIT},
            'backbone.ln1 (24',
        ),
    ],
)
def test_naming_acad_is_enough_over_any_base_head(name, options, expected):
    config = read_upstream_config(name, **options)
    config.merge_from_dict({'model.head.type': 'ACADClsHead'})
    config.model.head.num_classes = 3
    assert complete_head(config) == f'ACADClsHead reads {expected} channels).'
    head = MODELS.build(config.model.head)
    head.init_weights()
    assert head.classifier.dropout is True


def test_inherited_options_do_not_disable_acad():
    zeros = dict(type='Constant', layer='Linear', val=0)
    head = dict(type='ACADClsHead', num_classes=3, dropout=0.0, hidden_dim=9, init_cfg=zeros)
    config = make_config(dict(type='UserNet', output='map'), head=head)
    complete_head(config)
    head = MODELS.build(config.model.head)
    head.init_weights()
    assert head.classifier.dropout and all(layer.weight.any() for layer in head.classifier.mlp)
    config.model.head.gian = 4
    with pytest.raises(UsageError, match=r'unknown option gian\. Did you mean gain'):
        complete_head(config)


@pytest.mark.parametrize('fast', [False, dict(bf16=False)], ids=['default loop', 'fast loop'])
def test_runner_completes_a_named_head_and_keeps_the_hooks(fast, tmp_path):
    head = {'model.head.type': 'SPSMidLevelHead', 'model.head.acad': {}, 'log_level': 'INFO'}
    config = make_tiny_config('plain_digits', tmp_path, custom_hooks=[dict(type='EMAHook')], **head)
    config.fast = fast
    runner = build_runner(config)
    runner.train()
    assert {'EMAHook', 'ACADHook'} <= {type(hook).__name__ for hook in runner.hooks}
    line = 'reads backbone.stages.1 (32 channels) and backbone.stages.2 (128 channels).'
    assert next(tmp_path.glob('*/*.log')).read_text().count(line) == 1
    loaded = fgreg_plugin.load(tmp_path / 'epoch_2.pth')
    assert loaded.classifier.head.classifier.high.prev_weight_grad.any()
    embeddings = fgreg_plugin.models.extract_features(loaded, torch.rand(3, 1, 8, 8))
    assert embeddings.shape == (3, 128)


def test_result_trains_under_mmengines_own_runner(tmp_path):
    config = make_tiny_config('plain_digits', tmp_path, **{'model.head.num_classes': 10})
    model = build_stock_runner(add_head(config, 'acad+sps')).train()
    assert model.head.classifier.high.prev_weight_grad.any()


@pytest.mark.parametrize(
    ('backbone', 'channels', 'last_index'),
    [
        (dict(type='MobileNetV2', widen_factor=0.25), (8, 16), 7),
        (dict(type='TimmFeatures', model_name='test_resnet'), (48, 192), -1),
        (
            dict(type='VisionTransformer', arch=TINY_VIT | dict(num_layers=6), out_type='featmap'),
            (24, 24),
            5,
        ),
    ],
)
def test_cut_off_backbone_is_an_error_whose_advice_works(backbone, channels, last_index):
    head = dict(type='SPSMidLevelHead', num_classes=3, in_channels=channels)
    config = make_config(backbone | dict(out_indices=[2, 3]), head=head)
    with pytest.raises(UsageError, match=rf'\[2, 3\] cuts off \d+%.* Set it to \({last_index},\)'):
        complete_head(config)
    for allowed in (dict(allow_partial_backbone=True), dict(train_dataloader=None)):
        (copy := deepcopy(config)).update(allowed)
        assert complete_head(copy) and copy.model == config.model

    config.model.backbone.out_indices = [last_index]
    complete_head(config)
    model = MODELS.build(config.model)
    sum(model.loss(torch.rand(2, 3, 32, 32), make_data_samples([0, 1])).values()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_head_on_logits_is_an_error_whose_advice_works():
    head = dict(type='ACADClsHead', num_classes=3, in_channels=10)
    config = make_config(dict(type='LeNet5', num_classes=10), head=head)
    with pytest.raises(UsageError, match=r'logits of backbone\.classifier\.2.*in_channels=None'):
        complete_head(config)
    config.model.head.in_channels = None
    assert 'the input of backbone.classifier.2 (84 channels)' in complete_head(config)


def test_shipped_head_configs_are_left_as_written():
    for name in ('acad_digits', 'sps_digits', 'acad_robust_small_fmnist'):
        complete_head(config := read_config(name))
        assert config.model.keys() <= {'type', 'backbone', 'neck', 'head'}
        assert 'normalize_mid' not in config.model.head


def test_normalized_mid_branch_learns_at_a_rate_of_one_tenth():
    prototypes, accuracies = torch.randn(10, 128, 3, 3), []
    for normalize_mid in (False, True):
        head = SPSMidLevelHead(10, (128, 4), release_at=1, normalize_mid=normalize_mid)
        optimizer = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)
        for _ in range(60):
            labels = torch.randint(10, (32,))
            mid_map = 3 * (prototypes[labels] + torch.randn(32, 128, 3, 3)).relu()
            feats = mid_map, torch.zeros(32, 4)
            optimizer.zero_grad()
            head.loss(feats, make_data_samples(labels))['loss_mid'].backward()
            optimizer.step()
        predictions = head.eval().prediction_logits(feats)[1]['mid'].argmax(1)
        accuracies.append((predictions == labels).float().mean())
    assert accuracies[0] < 0.5 and accuracies[1] > 0.9


def test_mid_layer_of_the_user_is_completed_and_never_replaced():
    backbone = dict(type='VisionTransformer', arch=TINY_VIT, img_size=32, patch_size=8)
    head = dict(type='SPSMidLevelHead', num_classes=3)
    config = make_config(backbone, head=head, mid_layer=dict(path='backbone.layers.0'))
    assert 'reads backbone.layers.0 (24 channels)' in complete_head(config)
    assert config.model.mid_layer == dict(path='backbone.layers.0', layout='NLC', prefix_tokens=1)
    config.model.mid_layer.path = 'backbone.layer.0'
    with pytest.raises(UsageError, match=r'mid_layer=.*backbone\.layer\.0.* is none'):
        complete_head(config)


def test_unused_parameters_without_a_setting_to_blame_are_reported(monkeypatch):
    config = make_config(dict(type='UserNet', output='logits'), head=dict(type='ACADClsHead'))
    monkeypatch.setattr(UserNet, 'forward', lambda self, images: self.second(self.first(images)))
    assert complete_head(config).endswith("do not depend on 48% of the backbone's parameters.")


def test_mmengines_own_runner_rejects_a_cut_off_backbone(tmp_path):
    options = {'model.backbone.out_indices': (0, 1), 'model.head.in_channels': (8, 32)}
    config = make_tiny_config('sps_digits', tmp_path, **options, **{'model.head.num_classes': 10})
    with pytest.raises(UsageError, match=r'out_indices=\(0, 1\) cuts off'):
        build_stock_runner(config).train()


@MODELS.register_module()
class FlattenedMapNet(nn.Sequential):
    """Returns (B, 64, 16), where 64 is also the size of an earlier grid."""

    def __init__(self):
        convolutions = (nn.Conv2d(a, b, 3, 2, 1) for a, b in ((3, 8), (8, 32), (32, 64)))
        super().__init__(*convolutions, nn.Flatten(2))


def test_a_flattened_map_is_not_read_as_tokens():
    model = add_head(make_config(dict(type='FlattenedMapNet')), 'acad').model
    assert (model.head.in_channels, model.last_layer.layout) == (64, 'NCL')


def test_a_dropout_of_zero_stays_off():
    config = add_head(make_config(dict(type='FlattenedMapNet')), 'acad', dropout=0.0)
    complete_head(config)
    assert config.model.head.dropout == 0


def test_acad_on_vgg_reads_the_features_and_not_the_logits():
    model = add_head(_read_upstream_config('vgg/vgg11_8xb32_in1k'), 'acad').model
    assert (model.head.in_channels, model.last_layer.is_logits) == (4096, True)
