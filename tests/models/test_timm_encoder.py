import json

import pytest
import timm
import torch
from mmpretrain.registry import MODELS

from fgreg_plugin import UsageError
from fgreg_plugin.models import TimmEncoder, TimmFeatures, resolve_timm_config


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('test_vit', {'img_size': 64}),
        ('test_efficientnet', {}),
        ('test_convnext', {}),
        ('test_resnet', {}),
        ('hiera_tiny_224', {'img_size': 64, 'embed_dim': 16, 'stages': (1, 1, 1, 1)}),
        ('swin_tiny_patch4_window7_224', {'img_size': 64, 'depths': (1, 1, 1, 1)}),
    ],
)
@pytest.mark.parametrize('with_mid', [False, True])
def test_encoder_returns_the_input_of_timms_classifier(name, options, with_mid):
    encoder = TimmEncoder(name, with_mid=with_mid, **options).eval()
    plain = timm.create_model(name, num_classes=0, **options).eval()
    plain.load_state_dict(encoder.timm_model.state_dict())
    images = torch.randn(2, 3, 64, 64)
    *maps, vector = encoder(images)
    variance, mean = torch.var_mean(plain(images), 1, keepdim=True, correction=0)
    torch.testing.assert_close(vector, (plain(images) - mean) / (variance + 1e-5).sqrt())
    assert [feature_map.shape[2:] for feature_map in maps] == [(4, 4)] * with_mid
    assert all(feature_map.mean(1).abs().max() < 1e-4 for feature_map in maps)
    assert sum(map(len, encoder.group_layers())) == len(list(plain.parameters()))


def test_frozen_share_freezes_pretrained_layers_and_keeps_input_gradient():
    def get_frozen_names(encoder):
        return {name for name, p in encoder.timm_model.named_parameters() if not p.requires_grad}

    assert not get_frozen_names(TimmEncoder('test_vit', False, frozen_share=0.75))
    encoder = TimmEncoder('test_vit', True, frozen_share=0.75, img_size=32)
    assert {'pos_embed', 'blocks.3.mlp.fc2.bias'} <= get_frozen_names(encoder)
    assert not {'blocks.4.norm1.weight', 'norm.weight'} & get_frozen_names(encoder)
    images = torch.rand(1, 3, 32, 32, requires_grad=True)
    encoder(images)[0][0, 0].backward()
    assert images.grad.any()
    with pytest.raises(UsageError, match='frozen_share'):
        TimmEncoder('test_vit', frozen_share=9)


def test_encoder_weights_do_not_load_into_timm_features():
    with pytest.raises(RuntimeError, match='standardises'):
        TimmFeatures('test_resnet').load_state_dict(TimmEncoder('test_resnet').state_dict())


def test_skip_pretrained_weights_downloads_nothing_and_keeps_layers_frozen(monkeypatch):
    encoder = TimmEncoder('test_vit', True, frozen_share=0.75)
    monkeypatch.delattr(timm, 'create_model')
    encoder.skip_pretrained_weights()
    encoder.init_weights()
    assert encoder.pretrained and not encoder.timm_model.pos_embed.requires_grad


@pytest.mark.parametrize('backbone_type', ['TimmEncoder', 'TimmFeatures'])
def test_resolved_local_dir_config_builds_the_same_function_alone(backbone_type, tmp_path):
    pretrained_cfg = dict(input_size=[3, 48, 48], fixed_input_size=True)
    arguments = dict(depth=2, act_layer='relu', num_classes=7)
    content = dict(architecture='test_vit', pretrained_cfg=pretrained_cfg, model_args=arguments)
    (tmp_path / 'config.json').write_text(json.dumps(content))
    config = dict(type=backbone_type, model_name=f'local-dir:{tmp_path}')
    original, resolved = MODELS.build(config), resolve_timm_config(config)
    (tmp_path / 'config.json').unlink()
    rebuilt, images = MODELS.build(resolved), torch.rand(2, 3, 48, 48)
    rebuilt.load_state_dict(original.state_dict())
    assert resolved['model_name'] == 'test_vit'
    torch.testing.assert_close(rebuilt(images), original(images))
