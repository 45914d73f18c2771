import copy
import random

import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fgreg_plugin import UsageError, evaluate_robustness

from ..helpers import Mapped, make_linear_model


def get_robust_flags(report):
    return [image.fooled_by[report.ball.label] is None for image in report.images]


def evaluate_unchecked(*args, **kwargs):
    return evaluate_robustness(*args, checks=False, **kwargs)


@pytest.mark.parametrize(('norm', 'eps'), [('Linf', 0.01), ('L2', 0.05)])
@pytest.mark.parametrize('num_classes', [2, 3, 4, 10, 1000])
def test_matches_the_closed_form_on_a_linear_model(num_classes, norm, eps):
    model, images = make_linear_model(num_classes), 0.2 + 0.6 * torch.rand(200, 1, 6, 6)
    logits, weight = model(images).detach(), model[1].weight.detach()
    labels = logits.argmax(1)
    max_change = eps * (weight[labels, None] - weight).norm(1 if norm == 'Linf' else 2, dim=2)
    expected = (logits.amax(1, keepdim=True) - logits >= max_change).all(1)
    assert 0.1 < expected.float().mean() < 0.9
    assert (
        get_robust_flags(evaluate_unchecked(model, images, labels, eps=eps, norm=norm))
        == expected.tolist()
    )


@pytest.mark.parametrize(('norm', 'eps'), [('Linf', 0.1), ('L2', 0.5)])
def test_fools_every_image_that_autoattack_apgd_fools(norm, eps, digits):
    model, images, labels = digits
    attack = AutoAttack(
        model, eps=eps, norm=norm, seed=0, version='custom', attacks=['apgd-ce', 'apgd-t']
    )
    attack.apgd.n_restarts = 1
    is_robust = model(attack.run_standard_evaluation(images, labels)[0]).argmax(1) == labels
    assert 20 <= is_robust.sum() <= 80
    actual = torch.tensor(
        get_robust_flags(evaluate_unchecked(model, images, labels, eps=eps, norm=norm))
    )
    assert not (actual & ~is_robust).any()


def test_result_is_independent_of_logit_scale_batch_size_and_loader(digits):
    model, images, labels = digits[0], digits[1][:40], digits[2][:40]
    expected = get_robust_flags(evaluate_unchecked(model, images, labels, eps=0.1))
    assert 5 < sum(expected) < 35
    for factor in (100, 0.01, 1e-12):
        scaled = Mapped(model, after=lambda logits, factor=factor: logits * factor)
        assert get_robust_flags(evaluate_unchecked(scaled, images, labels, eps=0.1)) == expected
    assert (
        get_robust_flags(evaluate_unchecked(model, images, labels, eps=0.1, batch_size=7))
        == expected
    )
    loader = DataLoader(TensorDataset(images, labels), batch_size=9)
    assert get_robust_flags(evaluate_unchecked(model, loader, eps=0.1)) == expected
    assert (
        get_robust_flags(evaluate_unchecked(model, iter(loader), eps=0.1, max_images=30))
        == expected[:30]
    )
    assert (
        get_robust_flags(
            evaluate_unchecked(model, images.double().numpy(), labels.tolist(), eps=0.1)
        )
        == expected
    )


def test_list_of_tensors_is_accepted(digits):
    model, images, labels = digits
    report = evaluate_unchecked(model, list(images), list(labels), eps=0)
    assert report.clean_accuracy == (model(images).argmax(1) == labels).sum()


def test_batch_size_is_halved_when_memory_runs_out(digits):
    model, images, labels = digits[0], digits[1][:30], digits[2][:30]
    options = {'eps': 0.1, 'attacks': 'pgd'}
    expected = evaluate_unchecked(model, images, labels, batch_size=8, **options)

    def limit_memory(x):
        if len(x) > 8 and x.requires_grad and x.std(0).any():  # not the timed pass's equal images
            raise torch.OutOfMemoryError('CUDA out of memory.')
        return x

    actual = evaluate_unchecked(
        Mapped(model, limit_memory), images, labels, batch_size=32, **options
    )
    assert actual.settings['batch_size'] == 8
    assert actual.figures == expected.figures


def test_bf16_attack_matches_fp32(digits):
    model, images, labels = digits
    expected, actual = (
        evaluate_unchecked(model, images[:30], labels[:30], eps=0.1, bf16=b) for b in (False, True)
    )
    assert actual.robust_accuracy == expected.robust_accuracy


def test_accuracy_is_clean_at_eps_zero_and_decreases_with_eps(digits):
    model, images, labels = digits
    radii = [0, '8/255', 0.1, 0.5]
    report = evaluate_robustness(model, images, labels, eps=radii, attacks=['fgsm', 'pgd'])
    clean = (model(images).argmax(1) == labels).sum().item()
    assert report.robust_accuracy == report.clean_accuracy == report.accuracy('pgd', 0) == clean
    curve = [report.accuracy('reliable', eps) for eps in radii]
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] == 0
    weak = [result for result in report.figures if result.name in ('fgsm', 'pgd')]
    assert len(weak) == 8
    assert all(result.reliable_accuracy <= result.accuracy for result in weak)


def test_model_inputs_and_rng_state_are_unchanged(digits):
    model, images, labels = copy.deepcopy(digits)
    model.train()[1].eval()
    model(images).sum().backward()

    def capture_state():
        return (
            [
                item.clone()
                for item in (*model.state_dict().values(), images, torch.get_rng_state())
            ],
            [(p.grad.clone(), p.requires_grad, p.stride()) for p in model.parameters()],
            [module.training for module in model.modules()],
            (
                random.getstate()[1],
                np.random.get_state()[1],
                np.random.get_state()[2],
            ),
        )

    before = capture_state()
    with torch.inference_mode():
        report = evaluate_robustness(model, images, labels, eps=0.1, attacks=['pgd', 'newtonfool'])
    torch.testing.assert_close(capture_state(), before, rtol=0, atol=0)
    assert report.robust_accuracy == evaluate_unchecked(*digits, eps=0.1).robust_accuracy


def test_unoptimizable_model_gets_the_same_accuracy(digits):
    model, images, labels = digits

    class UnoptimizableModel(nn.Module):
        """It calls `view` on a map, and has a norm that does not follow the convolution before."""

        def __init__(self):
            super().__init__()
            self.second, self.norm, self.first, self.fc = model[3], model[1], model[0], model[6]

        def forward(self, x):
            return self.fc(self.second(self.norm(self.first(x)).relu()).relu().view(len(x), -1))

    expected = get_robust_flags(evaluate_unchecked(model, images, labels, eps=0.1))
    assert (
        get_robust_flags(evaluate_unchecked(UnoptimizableModel(), images, labels, eps=0.1))
        == expected
    )


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda x, y: {'images': x * 255}, r'\[0, 1\]'),
        (lambda x, y: {'images': x * torch.nan}, r'\[0, 1\]'),
        (lambda x, y: {'images': x[:, 0]}, r'\(N, C, H, W\)'),
        (lambda x, y: {'images': x[:0], 'labels': y[:0]}, 'no images'),
        (lambda x, y: {'labels': y[:5]}, '5 labels'),
        (lambda x, y: {'labels': None}, 'images and labels'),
        (lambda x, y: {'labels': y + 1}, 'label 10'),
        (lambda x, y: {'eps': 8}, '8/255'),
        (lambda x, y: {'labels': ['cat'] * len(y)}, 'class indices, not names'),
        (lambda x, y: {'images': [x[0], x[1, :, :4]], 'labels': y[:2]}, 'equally sized'),
        (lambda x, y: {'protocol': 'strong'}, 'reliable, paper'),
        (lambda x, y: {'protocol': 'paper', 'norm': 'L2'}, 'Linf'),
        (lambda x, y: {'attacks': ['Nothing']}, 'art.attacks.evasion'),
        (lambda x, y: {'attacks': [{'type': 'DeepFool', 'steps': 3}]}, 'takes no steps'),
        (lambda x, y: {'model': Mapped(make_linear_model(1, (1, 8, 8)))}, r'2\+ classes'),
        (lambda x, y: {'model': Mapped(make_linear_model(10, (1, 8, 8)), torch.log)}, 'NaN'),
    ],
)
def test_invalid_input_raises_usage_error(change, message, digits):
    model, images, labels = digits
    arguments = {'model': model, 'images': images, 'labels': labels} | change(images, labels)
    with pytest.raises(UsageError, match=message):
        evaluate_robustness(**arguments)


NEEDS_TORCHSCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, 'script'), reason='newer torch lacks it'
)


def add_weight_norm(model):
    model = copy.deepcopy(model)
    nn.utils.weight_norm(model[0])
    return model


@pytest.mark.parametrize(
    'create_variant',
    [
        pytest.param(getattr(torch.jit, 'script', None), marks=NEEDS_TORCHSCRIPT),
        add_weight_norm,
        lambda model: Mapped(model, before=lambda x: x.sub_(1) + 1),
        lambda model: Mapped(model, after=torch.squeeze),
    ],
    ids=['scripted', 'weight norm', 'in place', 'squeezed'],
)
def test_common_model_variants_get_the_same_accuracy(create_variant, digits):
    model, images, labels = digits[0], digits[1][:21].clone(), digits[2][:21]
    options = {'eps': 0.1, 'attacks': 'fgsm', 'batch_size': 19}
    expected = evaluate_unchecked(model, images, labels, **options).figures
    assert evaluate_unchecked(create_variant(model), images, labels, **options).figures == expected
    assert torch.equal(images, digits[1][:21])
