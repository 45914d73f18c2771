"""Runs on a GPU if there is one, and otherwise on `simdevice`, in a subprocess."""

import sys
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from mmengine.device import get_device

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.engine.adversarial.objective import AdversarialConfig, AdversarialLoss
from fgreg_plugin.optimization import frozen_model
from fgreg_plugin.robustness.target import EvaluationTarget

from ..engine.test_adversarial import build_color_classifier
from ..helpers import Mapped, make_data_samples, run

DEVICE = get_device()
needs_device = pytest.mark.skipif(DEVICE == 'cpu', reason='runs in the subprocess below')


@pytest.mark.skipif(DEVICE != 'cpu', reason='the tests run on this device')
def test_on_simulated_device():
    output = run(sys.executable, '-m', 'pytest', '-q', '-p', 'tests.simdevice', __file__)
    assert '4 passed' in output


@needs_device
def test_device_gives_the_results_of_the_cpu(digits):
    model, images, labels = digits[0], digits[1][:16], digits[2][:16]
    model = Mapped(model, lambda x: (255 * x).round().byte() / 255)
    with patch('fgreg_plugin.attacks.cascade.SQUARE_QUERIES', 20):
        expected = evaluate_robustness(model, images, labels, eps=0.1)
        actual = evaluate_robustness(deepcopy(model).to(DEVICE), images, labels, eps=0.1)
    assert actual.settings['device'] == DEVICE
    assert actual.settings['adaptations'] == ['preprocessing bypass']
    assert 0 < actual.robust_accuracy == expected.robust_accuracy < expected.clean_accuracy


@needs_device
def test_pgd_training_makes_one_optimized_copy_a_step_under_tf32():
    classifier = build_color_classifier().to(DEVICE)
    for module in classifier.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_var.uniform_(0.5, 2)  # so that folding changes the rounding
    loss = AdversarialLoss(classifier, AdversarialConfig(0.03, 'pgd', steps=1))
    samples = [sample.to(DEVICE) for sample in make_data_samples([0, 1])]
    assert torch.backends.cudnn.allow_tf32
    with patch.object(frozen_model, 'deepcopy', wraps=deepcopy) as copy_model:
        loss(torch.randn(2, 3, 8, 8).to(DEVICE), samples)
    assert copy_model.call_count == 1


@needs_device
def test_batch_size_follows_free_memory():
    model = torch.nn.Sequential(
        *(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.ReLU()),
        *(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()),
    ).to(DEVICE)
    example, sizes = torch.rand(1, 3, 448, 448).to(DEVICE), []
    for free_bytes in (2**30, 2**35):
        backend = torch.get_device_module(DEVICE)
        with patch.object(backend, 'mem_get_info', return_value=(free_bytes, 2**36), create=True):
            sizes.append(EvaluationTarget(model, example).model.batch_size)
    assert sizes[1] == 32 * sizes[0] >= 64


@needs_device
def test_steps_and_queries_seldom_wait_for_the_device(digits):
    model, images, labels = deepcopy(digits[0]).to(DEVICE), digits[1][:4], digits[2][:4]
    pass_sizes = []
    model.register_forward_pre_hook(lambda module, args: pass_sizes.append(len(args[0])))
    if DEVICE == 'sim':
        from ..simdevice import sync_counts

        sync_counts.clear()
        evaluate_robustness(model, images, labels, eps=0.01, checks=False)
        sync_count = sync_counts.total()
    else:
        with pytest.warns(UserWarning, match='synchronizing') as records:
            torch.cuda.set_sync_debug_mode('warn')
            try:
                evaluate_robustness(model, images, labels, eps=0.01, checks=False)
            finally:
                torch.cuda.set_sync_debug_mode('default')
        sync_count = len(records)
    assert 0 < sync_count < len(pass_sizes) / 2
