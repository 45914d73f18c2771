import pytest
import timm
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

from fgreg_plugin import ACADClsHead, UsageError, connect_acad, create_model
from fgreg_plugin.models import get_export_weights

from ..helpers import make_data_samples

LABELS = torch.tensor([0, 1, 2, 0])


def make_images():
    return torch.randn(4, 3, 32, 32)


@pytest.mark.parametrize(
    ('options', 'head'),
    [
        (dict(method='acad', acad=dict(gamma=0.3)), dict(type='ACADClsHead', gamma=0.3)),
        (
            dict(method='acad+sps', sps=dict(num_mid_branches=2, high_loss_weight=0.5)),
            dict(type='SPSMidLevelHead', acad={}, num_mid_branches=2, high_loss_weight=0.5),
        ),
    ],
)
def test_loss_equals_that_of_the_registered_head(options, head):
    model, batch = create_model('test_resnet', num_classes=3, **options), make_images()
    channels = (192, 96) if 'sps' in options else 96
    head = MODELS.build(head | dict(num_classes=3, in_channels=channels))
    head.load_state_dict(model.head.state_dict())
    torch.manual_seed(1)
    expected = sum(head.loss(model.backbone(batch), make_data_samples(LABELS)).values())
    torch.manual_seed(1)
    torch.testing.assert_close(model(batch, LABELS), expected)


@pytest.mark.parametrize('method', ['plain', 'acad', 'sps', 'acad+sps'])
def test_one_loop_trains_every_method(method):
    model, batch = create_model('test_resnet', method, num_classes=3), make_images()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    connect_acad(model, optimizer)
    for step in range(25):
        model.set_progress(step / 25)
        optimizer.zero_grad()
        model(batch, LABELS).backward()
        optimizer.step()
    assert torch.equal(model.eval()(batch).argmax(1), LABELS)


def test_acad_captures_the_unclipped_gradient_and_raises_without_a_connection():
    model = create_model('test_resnet', 'acad', num_classes=3)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model.classifier.fc.weight
    with pytest.raises(UsageError, match='does not train'):
        connect_acad(model, torch.optim.SGD(model.backbone.parameters(), 0.1))
    connection = connect_acad(model, optimizer)
    F.cross_entropy(model(make_images()), LABELS).backward()
    before, gradient = weight.detach().clone(), weight.grad.clone()
    connection.before_clipping()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert torch.equal(model.classifier.prev_weight, before)
    assert torch.equal(model.classifier.prev_weight_grad, gradient)

    connection.remove()
    model(make_images(), LABELS).backward()
    optimizer.step()
    with pytest.raises(UsageError, match='ACAD needs'):
        model(make_images())


def test_sps_raises_on_a_training_pass_without_labels():
    with pytest.raises(UsageError, match=r'model\(images, labels\)'):
        create_model('test_resnet', 'sps', num_classes=3)(make_images())


def test_pretrained_weights_and_their_data_settings_reach_the_model(tmp_path):
    source = timm.create_model('test_resnet')
    torch.save(source.state_dict(), tmp_path / 'w.pth')
    overlay = dict(file=str(tmp_path / 'w.pth'), mean=(0.1, 0.2, 0.3))
    model = create_model(
        'test_resnet', num_classes=3, pretrained=True, pretrained_cfg_overlay=overlay
    )
    assert torch.equal(
        model.backbone.timm_model.layer1[0].conv1.weight, source.layer1[0].conv1.weight
    )
    assert timm.data.resolve_model_data_config(model)['mean'] == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    'name', ['test_byobnet', 'test_convnext', 'test_efficientnet', 'test_mambaout', 'test_vit']
)
def test_other_backbone_families_train(name):
    size = dict(img_size=32) if 'vit' in name else {}
    model = create_model(name, 'acad+sps', num_classes=3, in_chans=1, **size)
    model(make_images()[:, :1], LABELS).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    'options', [dict(method='dropout'), dict(method='acad', sps={'repeats': 2})]
)
def test_unknown_method_and_unused_options_raise(options):
    with pytest.raises(UsageError, match='method'):
        create_model('test_resnet', num_classes=3, **options)


def test_sps_raises_after_a_step_without_set_progress():
    model = create_model('test_resnet', 'sps', num_classes=3)
    for _ in range(2):
        model(make_images(), LABELS).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(UsageError, match='set_progress'):
        model(make_images(), LABELS)


@pytest.mark.parametrize('uses_scaler', [False, True])
@pytest.mark.parametrize('clip', [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_clipping_without_before_clipping_raises_once_it_changes_the_gradient(clip, uses_scaler):
    model = create_model('test_resnet', 'acad', num_classes=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler('cpu', enabled=uses_scaler)
    connect_acad(model, optimizer)

    def take_step(limit):
        optimizer.zero_grad()
        for _ in range(2):
            scaler.scale(model(make_images(), LABELS)).backward()
        scaler.unscale_(optimizer)
        clip(model.parameters(), limit)
        scaler.step(optimizer)
        scaler.update()

    take_step(1e9)
    assert torch.equal(model.classifier.prev_weight_grad, model.classifier.fc.weight.grad)
    with pytest.raises(UsageError, match='before_clipping'):
        take_step(1e-3)


@MODELS.register_module()
class NegatedACADHead(ACADClsHead):
    def forward(self, feats):
        return -super().forward(feats)


@pytest.mark.parametrize(
    ('setting', 'backbone', 'head', 'options'),
    [
        ('gain', {}, dict(gain=4), dict(acad=dict(gain=4))),
        ('act_layer', dict(act_layer='gelu'), {}, dict(act_layer='gelu')),
        ('out_indices', dict(out_indices=(-2,)), {}, None),
        ('head', {}, dict(type='NegatedACADHead'), None),
        (
            'predict_from',
            dict(out_indices=(-2, -1), drop_path_rate=0.1),
            dict(type='SPSMidLevelHead', in_channels=(64, 64), predict_from='mid'),
            dict(sps=dict(predict_from='mid')),
        ),
    ],
)
def test_exported_weights_give_the_same_function_or_raise(setting, backbone, head, options):
    backbone = dict(type='TimmFeatures', model_name='test_vit', img_size=32) | backbone
    head = dict(type='ACADClsHead', in_channels=64, num_classes=3) | head
    classifier = MODELS.build(dict(type='ImageClassifier', backbone=backbone, head=head)).eval()
    arguments = dict(method='sps' if 'SPS' in head['type'] else 'acad', num_classes=3, img_size=32)
    with pytest.raises(UsageError, match=f'The weights need {setting}='):
        create_model('test_vit', **arguments).load_state_dict(get_export_weights(classifier))
    if options is not None:
        model, images = create_model('test_vit', **arguments, **options).eval(), make_images()
        expected = classifier.head.prediction_logits(classifier.backbone(images))[0]
        for weights in (get_export_weights(classifier), classifier.state_dict()):  # an older export
            model.load_state_dict(weights)
            torch.testing.assert_close(model(images), expected)
