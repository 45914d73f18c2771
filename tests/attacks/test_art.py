"""The paper's protocol against upstream ART, called as in the authors' script."""

import numpy as np
import pytest
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import nn

from fgreg_plugin import UsageError, evaluate_robustness
from fgreg_plugin.attacks.art_attacks import SUPPORTED_ATTACKS
from fgreg_plugin.attacks.art_estimator import FastClassifier
from fgreg_plugin.attacks.search import AttackBatch
from fgreg_plugin.optimization.frozen_model import FrozenModel
from fgreg_plugin.optimization.isolation import isolate_global_state
from fgreg_plugin.robustness.config import RobustnessConfig
from fgreg_plugin.robustness.plan import create_plan
from fgreg_plugin.robustness.target import EvaluationTarget

from ..helpers import Mapped, make_linear_model

MEAN, STD = (0.5, 0.4, 0.3), (0.25, 0.2, 0.3)
BATCH_OPTIONS = {'batch_size': 16}
UPSTREAM_ATTACKS = {
    'paper-fgsm': lambda art: evasion.FastGradientMethod(art, eps=0.03, **BATCH_OPTIONS),
    'paper-pgd': lambda art: evasion.ProjectedGradientDescent(
        art,
        eps=8 / 255,
        eps_step=0.8 / 255,
        max_iter=10,
        num_random_init=1,
        verbose=False,
        **BATCH_OPTIONS,
    ),
    'paper-jsma': lambda art: evasion.SaliencyMapMethod(
        art, 0.1, 0.1, verbose=False, **BATCH_OPTIONS
    ),
    'paper-newtonfool': lambda art: evasion.NewtonFool(
        art, 5, 0.01, verbose=False, **BATCH_OPTIONS
    ),
}


def create_upstream_classifier(model, shape, classes, limits=(0, 1)):
    return PyTorchClassifier(
        model, nn.CrossEntropyLoss(), shape, classes, clip_values=limits, device_type='cpu'
    )


@pytest.mark.parametrize('name', UPSTREAM_ATTACKS)
def test_paper_attacks_match_upstream_art_in_z_scores(name):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5)).eval()
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    model, images = Mapped(network, lambda x: (x - mean) / std), torch.rand(40, 3, 6, 6)
    upstream = create_upstream_classifier(network, (3, 6, 6), 5, limits=(-2.0, 3.0))
    np.random.seed(7)
    expected = torch.tensor(
        UPSTREAM_ATTACKS[name](upstream).generate(((images - mean) / std).numpy())
    )

    target = EvaluationTarget(model, images, batch_size=4, normalization=(MEAN, STD))
    plan = create_plan(target, RobustnessConfig(protocol='paper', seed=7))
    measurement = next(item for item in plan.measurements if item.name == name)
    # No image counts as correct, so PGD takes every step on item.
    batch = AttackBatch(
        images,
        (model(images).argmax(1) + 1) % 5,
        target.raw_model.compute_logits(images),
        torch.arange(40),
    )
    # Every other image, in two calls, as one of two processes would see them.
    for rows in (slice(1, 20, 2), slice(21, 40, 2)):
        with isolate_global_state(7, images.device):
            attacked = measurement.run(batch[rows])
        torch.testing.assert_close((attacked - mean) / std, expected[rows], atol=1e-4, rtol=0)
    if name == 'paper-pgd':
        assert measurement.ball.eps == pytest.approx([8 / 255 * item for item in STD])


@pytest.mark.parametrize('eps', [0.1, 0.25])
@pytest.mark.parametrize(('name', 'steps_to_edge'), [('paper-pgd', 10), ('pgd', 4)])
def test_pgd_with_early_stopping_matches_upstream_art(name, steps_to_edge, eps, digits):
    model, images, labels = digits
    rows = slice(None) if name == 'paper-pgd' else model(images).argmax(1) == labels
    images, labels = images[rows], labels[rows]
    upstream = create_upstream_classifier(Mapped(model), (1, 8, 8), 10)
    attack = evasion.ProjectedGradientDescent(
        upstream,
        eps=eps,
        eps_step=eps / steps_to_edge,
        max_iter=10,
        num_random_init=1,
        verbose=False,
    )
    np.random.seed(0)
    expected = upstream.predict(attack.generate(images.numpy())).argmax(1) == labels.numpy()
    expected &= (model(images).argmax(1) == labels).numpy()
    options = (
        {'protocol': 'paper', 'paper_setup': 'imagenet'} if name != 'pgd' else {'attacks': name}
    )
    report = evaluate_robustness(model, images, labels, eps=eps, checks=False, **options)
    assert [image.correct[f'{name}@{eps}'] for image in report.images] == expected.tolist()


def test_accuracies_match_upstream_art_in_pixels(digits):
    model, images, labels = digits
    report = evaluate_robustness(
        model, images, labels, eps=0.1, attacks=['fgsm', 'BasicIterativeMethod'], checks=False
    )
    upstream = create_upstream_classifier(Mapped(model), (1, 8, 8), 10)
    for name, attack in {
        'fgsm': evasion.FastGradientMethod(upstream, eps=0.1),
        'BasicIterativeMethod': evasion.BasicIterativeMethod(upstream, 0.1, 0.025, verbose=False),
    }.items():
        predictions = upstream.predict(attack.generate(images.numpy(), labels.numpy())).argmax(1)
        assert report.accuracy(name) == (predictions == labels.numpy()).sum()


@pytest.mark.parametrize('label', [None, 2, np.array([0, 3, 3, 1, 0])])
def test_class_gradients_match_upstream_art(label):
    model, images = make_linear_model(4), torch.rand(5, 1, 6, 6)
    actual = FastClassifier(FrozenModel(model, images, 2), (1, 6, 6))
    upstream = create_upstream_classifier(model, (1, 6, 6), 4)
    np.testing.assert_allclose(
        *(item.class_gradient(images.numpy(), label=label) for item in (actual, upstream)),
        atol=1e-6,
    )


SHORT_RUNS = {
    'BoundaryAttack': dict(max_iter=5),
    'CarliniL0Method': dict(binary_search_steps=3, initial_const=1.0),
    'ElasticNet': dict(max_iter=10, binary_search_steps=2, initial_const=10.0),
    'HopSkipJump': dict(max_iter=1, max_eval=100),
    'PixelAttack': dict(th=8, max_iter=2),
    'SignOPTAttack': dict(max_iter=1, num_trial=10, k=10),
    'ThresholdAttack': dict(th=80, max_iter=10),
    'UniversalPerturbation': dict(max_iter=1),
    'Wasserstein': dict(max_iter=10, conjugate_sinkhorn_max_iter=3, projected_sinkhorn_max_iter=3),
}


@pytest.mark.parametrize('name', SUPPORTED_ATTACKS)
def test_supported_attack_fools_a_model(name):
    if package := {'AutoAttack': 'multiprocess', 'ThresholdAttack': 'cma'}.get(name):
        pytest.importorskip(package)
    model, images = make_linear_model(4), torch.rand(3, 1, 6, 6)
    target, logits = EvaluationTarget(model, images), model(images).detach()
    config = RobustnessConfig(eps=0.3, attacks=dict(type=name, **SHORT_RUNS.get(name, {})))
    (measurement,) = create_plan(target, config).measurements
    with isolate_global_state(0, images.device):
        attacked = measurement.run(AttackBatch(images, logits.argmax(1), logits, torch.arange(3)))
    attacked = measurement.ball.project(attacked, images) if measurement.ball else attacked
    assert (model(attacked).argmax(1) != logits.argmax(1)).any()


def test_invalid_art_option_raises_usage_error(digits):
    with pytest.raises(UsageError, match='DeepFool cannot run here'):
        evaluate_robustness(*digits, attacks=dict(type='DeepFool', max_iter=-1))


def test_paper_protocol_counts_only_images_that_are_correct_before_and_after():
    model, images = make_linear_model(2), torch.rand(20, 1, 6, 6)
    labels = 1 - model(images).argmax(1)  # so every successful attack makes an image correct
    report = evaluate_robustness(model, images, labels, eps=0.3, protocol='paper')
    assert {result.accuracy for result in report.figures} == {0}


def test_newtonfool_gets_probabilities_except_in_the_paper_protocol(digits):
    model, images, labels = digits[0], digits[1][:30], digits[2][:30]
    options = dict(eps=0, attacks='newtonfool', protocol='paper', checks=False)
    reports = [
        evaluate_robustness(Mapped(model, after=shift), images, labels, **options)
        for shift in (lambda logits: logits - 20, lambda logits: logits + 20)
    ]
    upstream = create_upstream_classifier(Mapped(model, after=nn.Softmax(1)), (1, 8, 8), 10)
    attacked = evasion.NewtonFool(upstream, 5, 0.01, verbose=False).generate(images.numpy())
    is_correct = (model(images).argmax(1) == labels).numpy()
    expected = 100 * (is_correct & (upstream.predict(attacked).argmax(1) == labels.numpy())).mean()
    assert [report.accuracy('newtonfool') for report in reports] == [pytest.approx(expected)] * 2
    assert reports[0].accuracy('paper-newtonfool') != reports[1].accuracy('paper-newtonfool')


@pytest.mark.parametrize(
    'name',
    [
        *('ZooAttack', 'VirtualAdversarialMethod', 'TargetedUniversalPerturbation', 'GeoDA'),
        *('AdversarialPatch', 'CompositeAdversarialAttackPyTorch', 'OverTheAirFlickeringPyTorch'),
    ],
)
def test_unsupported_attack_is_rejected_by_name(name):
    with pytest.raises(UsageError, match=f'{name}.*not supported'):
        RobustnessConfig(attacks=name)
