import io
import json
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.report.robustness_files import write_report
from fgreg_plugin.report.terminal import print_robustness_report

from ..helpers import Mapped


def evaluate_mapped(digits, count=50, eps=0.1, **mapping):
    model, images, labels = digits
    return evaluate_robustness(Mapped(model, **mapping), images[:count], labels[:count], eps=eps)


@pytest.fixture(scope='module')
def plain_report(digits):
    return evaluate_mapped(digits)


def compress_jpeg(images):
    results = []
    for pixels in (255 * images[:, 0]).round().byte().numpy():
        Image.fromarray(pixels).save(buffer := io.BytesIO(), 'JPEG', quality=90)
        results.append(np.array(Image.open(buffer)))
    return torch.tensor(np.stack(results))[:, None] / 255


def reverse_gradient(images):
    return 2 * images.detach() - images


def test_unsaturated_model_is_not_flagged(plain_report):
    assert [check.status for check in plain_report.checks] == ['ok'] * 9
    assert plain_report.verdict == 'No sign of gradient masking.'
    assert plain_report.trusted
    assert plain_report.settings['adaptations'] == []
    assert sum('square' in image.symptoms for image in plain_report.images) == 16


def test_small_logits_are_not_flagged(digits):
    assert evaluate_mapped(digits, after=lambda logits: logits * 0.01).flagged == []


def test_scaled_logits_are_flagged_and_reliable_accuracy_is_unchanged(digits, plain_report):
    report = evaluate_mapped(digits, after=lambda logits: logits * 100)
    assert {'saturated softmax', 'zero gradients', 'logit scale'} <= set(report.flagged)
    assert 'Quote the reliable one' in report.verdict
    assert report.robust_accuracy == plain_report.robust_accuracy


@pytest.mark.parametrize(
    ('preprocess', 'adaptation'),
    [
        (lambda x: (255 * x).round() / 255, 'straight-through rounding'),
        (lambda x: (255 * x).to(torch.uint8) / 255, 'preprocessing bypass'),
        (lambda x: torch.from_numpy(x.numpy().copy()), 'preprocessing bypass'),
        (compress_jpeg, 'preprocessing bypass'),
    ],
    ids=['rounding', 'uint8', 'numpy', 'jpeg'],
)
def test_attack_passes_through_steps_without_gradient(preprocess, adaptation, digits, plain_report):
    report = evaluate_mapped(digits, before=preprocess)
    assert report.settings['adaptations'] == [adaptation]
    assert report.robust_accuracy <= plain_report.robust_accuracy + 3
    assert 'no gradient' in report.flagged
    assert report.trusted


def test_bypass_follows_resizing_and_channel_order(digits):
    model, images, labels = digits

    def preprocess(x):
        return F.avg_pool2d(x.flip(1), 2)[:, :1]

    images = torch.cat([1 - images, 1 - images, images], 1)[:30]
    images = F.interpolate(images, scale_factor=2)
    expected, actual = (
        evaluate_robustness(Mapped(model, function), images, labels[:30], eps=0.1, checks=False)
        for function in (preprocess, lambda x: preprocess(x).detach())
    )
    assert actual.robust_accuracy == expected.robust_accuracy
    assert not any('square' in str(image.fooled_by) for image in actual.images)


@pytest.mark.parametrize(
    ('mapping', 'flag', 'adaptation'),
    [
        (dict(before=lambda x: x + 0.05 * torch.randn_like(x)), 'randomised model', 'averaging'),
        (dict(after=lambda logits: logits.softmax(1)), 'probabilities', 'log-probabilities'),
    ],
    ids=['noisy', 'softmax'],
)
def test_adapted_attack_still_warns(mapping, flag, adaptation, digits, plain_report):
    with pytest.warns(RuntimeWarning, match=f'Do not trust.*{flag}'):
        report = evaluate_mapped(digits, **mapping)
    assert adaptation in report.settings['adaptations'][0]
    assert report.robust_accuracy <= plain_report.robust_accuracy + 3


def test_square_takes_over_from_misleading_gradients_and_every_output_warns(
    digits, plain_report, tmp_path, capsys
):
    with pytest.warns(RuntimeWarning, match='Do not trust.*black box beats white box'):
        report = evaluate_mapped(digits, before=reverse_gradient)
    assert sum('square' in image.symptoms for image in report.images) > 2 * 16
    assert report.robust_accuracy <= plain_report.robust_accuracy + 6
    assert report.trusted is False
    print_robustness_report(report)
    write_report(report, tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / 'robustness.html').read_text('utf-8')):
        assert 'NOT TRUSTWORTHY' in text
        assert 'Do not trust' in text
    assert json.loads((tmp_path / 'robustness.json').read_text())['trusted'] is False


def test_gradient_that_cannot_be_restored_undermines_reliable_accuracy(digits):
    with pytest.warns(RuntimeWarning, match='Do not trust.*no gradient.*huge budget'):
        evaluate_mapped(digits, 12, eps=0.01, after=lambda logits: logits.detach())


def test_one_step_beating_many_is_flagged(digits):
    def reverse_gradient_off_grid(x):
        # The digits have 17 gray levels: the gradient is correct on them, and reversed between.
        is_clean = (x * 16 == (x * 16).round()).flatten(1).all(1).view(-1, 1, 1, 1)
        return torch.where(is_clean, x, reverse_gradient(x))

    with pytest.warns(RuntimeWarning):
        report = evaluate_mapped(digits, 20, before=reverse_gradient_off_grid)
    assert 'one step beats many' in report.flagged


def test_checks_on_too_few_images_are_not_tested(digits):
    report = evaluate_mapped(digits, 4)
    assert {check.status for check in report.checks} == {'not tested'}
    assert '9 of 9 had too few images' in report.verdict
    statuses = {check.name: check.status for check in evaluate_mapped(digits, eps=0.5).checks}
    assert statuses['black box beats white box'] == 'not tested'  # no image was left to try
    assert statuses['huge budget'] == 'ok'


def test_bypass_follows_a_center_crop_and_doubts_what_it_cannot_fit(digits):
    model, images, labels = digits
    images, labels = F.pad(images[:40], (2, 2, 2, 2)), labels[:40]

    def evaluate(preprocess):
        with warnings.catch_warnings(action='ignore'):
            return evaluate_robustness(Mapped(model, preprocess), images, labels, eps=0.1)

    expected = evaluate(lambda x: x[..., 2:-2, 2:-2])
    cropped = evaluate(lambda x: x.detach()[..., 2:-2, 2:-2])
    assert cropped.trusted and cropped.robust_accuracy <= expected.robust_accuracy + 3
    images = images.flip(-1)
    mirrored = evaluate(lambda x: x.detach().flip(-1)[..., 2:-2, 2:-2])
    assert mirrored.trusted is False and 'no gradient' in mirrored.flagged
