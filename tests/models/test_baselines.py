"""Tests that run on every config in the directory configs/baselines."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

import fgreg_plugin
from fgreg_plugin import UsageError
from fgreg_plugin.engine.fast import FastTrainLoop
from fgreg_plugin.engine.fast.step import BatchLabels
from fgreg_plugin.models.regularized_classifier import RegularisedClassifier
from fgreg_plugin.nn import set_progress
from fgreg_plugin.nn.dropouts import REGULARISERS
from fgreg_plugin.training.config_files import read_config

from ..helpers import make_data_samples
from ..processes import run_distributed
from .train_baselines import (
    BASELINES,
    build_baseline_runner,
    read_model_config,
    train_on_two_processes,
)

ACT_AT_INFERENCE = ('guided', 'frequency')


def build_small_model(name, **changes):
    model = read_model_config(name)
    model.backbone.widths, model.head.in_channels, model.head.num_classes = (8,) * 5, 8, 3
    model = MODELS.build(model | changes)
    set_progress(model, 0.9, 1)
    return model


def test_every_regulariser_has_a_config():
    used = {entry.type for name in BASELINES for entry in read_model_config(name).regularisers}
    assert used == set(REGULARISERS)


@pytest.mark.parametrize('name', BASELINES)
def test_regularizer_in_a_deepcopy_changes_training_but_not_inference(name):
    plain, model = build_small_model(name, regularisers=[]), deepcopy(build_small_model(name))
    model.load_state_dict(plain.state_dict(), strict=False)
    images, samples = torch.rand(6, 1, 28, 28), make_data_samples([0, 1, 2] * 2)
    assert torch.equal(model.eval()(images), plain.eval()(images)) != (name in ACT_AT_INFERENCE)
    unchanged = plain.train().loss(images, samples)['loss']
    assert any(model.train().loss(images, samples)['loss'] != unchanged for _ in range(60))

    with torch.autocast('cpu', torch.bfloat16):
        losses = model.loss(images[:2, :, :9, :9], samples[:2])
    assert all(loss.isfinite() for loss in losses.values())
    # A meta tensor has no values, so this fails if a step reads one back to the host.
    labels = [BatchLabels(torch.zeros(6, dtype=torch.long, device='meta'))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, 'autocast', lambda *_, **__: torch.amp.autocast('cpu', enabled=False))
        sum(model.to('meta').loss(images.to('meta'), labels).values()).backward()


def test_all_baselines_train_on_two_processes_and_load_from_checkpoints(tmp_path):
    run_distributed(train_on_two_processes, tmp_path, process_count=2)
    for name in BASELINES:
        images, logits = torch.load(tmp_path / name / 'example.pt')
        torch.testing.assert_close(
            fgreg_plugin.load(tmp_path / name / 'epoch_1.pth')(images), logits
        )


def test_resume_restores_regularizer_state(tmp_path):
    names = ('cluster_f_dx', 'guided', 'frequency', 'disout', 'late')
    options = {'model.regularisers': [read_model_config(name).regularisers[0] for name in names]}
    runner = build_baseline_runner('late', tmp_path, **options)
    expected = runner.train().state_dict()
    assert isinstance(runner.train_loop, FastTrainLoop)
    first = str(tmp_path / 'epoch_1.pth')
    resumed = build_baseline_runner('late', tmp_path / 'b', resume=True, load_from=first, **options)
    torch.testing.assert_close(resumed.train().state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(('name', 'count'), [('guided', 11_439_562), ('frequency', 11_463_050)])
def test_locations_give_the_parameter_counts_of_table_2(name, count):
    model_config = read_model_config(name)
    model_config.backbone.in_channels, model_config.head.num_classes = 3, 10
    with torch.device('meta'):
        model = MODELS.build(model_config)
    kernels = [value for key, value in model.named_buffers() if key.endswith('kernels')]
    assert sum(item.numel() for item in [*model.parameters(), *kernels]) == count


def test_disout_finds_the_next_convolution():
    model = build_small_model('disout')
    names = {module: name for name, module in model.backbone.stages.named_modules()}
    assert [names[item._next_convolution[0]] for item in model.regularisers][::2] == [
        '2.0.conv2',
        '2.1.conv2',
    ]


@pytest.mark.parametrize(('module_path', 'passes'), [('head.fc', 1), ('backbone.stages.4', 2)])
def test_r_drop_repeats_only_what_follows_its_dropout(module_path, passes):
    model, logits, calls = (
        build_small_model('r_drop', regularisers=dict(type='RDrop', before=module_path)),
        [],
        [],
    )
    model.head.register_forward_hook(lambda *args: logits.append(args[2]))
    model.backbone.register_forward_hook(lambda *args: calls.append(1))
    losses = model.loss(torch.rand(3, 1, 28, 28), make_data_samples([0, 1, 2]))
    assert len(calls) == passes and losses['loss_r_drop'] > 0
    expected = F.cross_entropy(torch.cat(logits), torch.tensor([0, 1, 2] * 2))
    torch.testing.assert_close(losses['loss'], expected)


@pytest.mark.parametrize('name', BASELINES)
def test_loss_does_not_scale_with_batch_size(name):
    model, images = build_small_model(name).train(), torch.rand(32, 1, 12, 12)
    torch.nn.init.normal_(model.head.fc.weight, std=0.5)  # so that two masks' predictions differ
    small, large = (
        sum(model.loss(images.repeat(n, 1, 1, 1), make_data_samples([0, 1] * 16 * n)).values())
        for n in (1, 4)
    )
    assert 0.5 < large / small < 2


@pytest.mark.parametrize(('options', 'fits'), [({}, True), ({'reduction': 'sum'}, False)])
def test_r_drop_fits_its_training_set_unless_its_loss_is_summed(options, fits):
    head = dict(type='LinearClsHead', num_classes=4, in_channels=32)
    regularizer = dict(type='RDrop', before='head.fc', **options)
    model = RegularisedClassifier(regularizer, backbone=torch.nn.Identity(), head=head)
    labels = torch.arange(4).repeat(16)
    features = (F.one_hot(labels).repeat(1, 8) + 0.5 * torch.rand(64, 32),)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(100):
        optimizer.zero_grad()
        sum(model.loss(features, [BatchLabels(labels)]).values()).backward()
        optimizer.step()
    loss = F.cross_entropy(model.eval()(features), labels)
    assert loss < 0.2 if fits else loss > 0.6


def test_regularizers_attach_to_timm_and_to_the_sps_head():
    model_config = read_config('sps_r18_cub_cpu').model
    model_config.type, model_config.head.num_classes = 'RegularisedClassifier', 3
    model_config.regularisers = [
        dict(type='GuidedDropout', after='backbone.timm_model.layer[34].*'),
        dict(type='ClusterDropout', before='head.classifier.mid.0.fc', descriptors=['f', 'dL/dx']),
    ]
    model = MODELS.build(model_config)
    sum(model.loss(torch.rand(2, 3, 32, 32), make_data_samples([0, 2])).values()).backward()
    assert [len(item.strength.grad) for item in model.regularisers[:4]] == [256, 256, 512, 512]
    assert model.regularisers[4].gradient_of_features.any()
    model_config.regularisers = [dict(type='RDrop', before='head.classifier.high')]
    with pytest.raises(UsageError, match='a loss of its own'):
        MODELS.build(model_config)
