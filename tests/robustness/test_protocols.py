import pytest
import torch
from torchvision.transforms.v2 import functional as TF

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.robustness import evaluator

from ..helpers import Mapped, make_linear_model


def test_rho_adv_matches_the_closed_form_for_two_classes():
    model, images = make_linear_model(2), 0.4 + 0.2 * torch.rand(30, 1, 6, 6)
    logits, weight = model(images).detach(), model[1].weight.detach()
    expected = (logits[:, 0] - logits[:, 1]).abs() / (weight[0] - weight[1]).abs().sum()
    report = evaluate_robustness(
        model, images, logits.argmax(1), protocol='paper', normalization=([0.5], [0.25])
    )
    assert [image.radius for image in report.images] == pytest.approx(
        (expected / 0.25).tolist(), rel=1e-2
    )
    assert report.rho_adv.mean_in_pixels == pytest.approx(expected.mean().item(), rel=5e-3)
    assert (report.rho_adv.units, report.rho_adv.never_changed) == ('z-scores', 0)
    assert report.ball.eps == 0.03 * 0.25


def test_table_6_is_labelled_as_assumed_and_has_no_jsma():
    model, images = make_linear_model(3, (3, 80, 80)), torch.rand(2, 3, 80, 80)
    report = evaluate_robustness(
        model, images, [0, 1], protocol='paper', normalization=([0.5] * 3, [0.2, 0.25, 0.3])
    )
    paper = {result.name: result for result in report.figures if result.protocol == 'paper'}
    assert set(paper) == {'paper-fgsm', 'paper-pgd'}
    assert paper['paper-pgd'].note == '2/255 in z-scores (assumed)'
    assert paper['paper-pgd'].ball.label == '0.4-0.6/255'


def test_corruptions_are_seeded_per_image(digits):
    model, images, labels = digits
    first, second = (
        evaluate_robustness(*digits, eps=0, protocol='corruptions', checks=False, batch_size=size)
        for size in (100, 3)
    )
    assert first.figures == second.figures
    assert sum(result.protocol == 'corruptions' for result in first.figures) == 25
    predictions = model(TF.adjust_contrast(images, 0.1)).argmax(1)
    assert first.accuracy('contrast-5') == (predictions == labels).sum()
    for name in ('gaussian-noise', 'blur', 'contrast', 'jpeg'):
        assert first.accuracy(f'{name}-5') < first.accuracy(f'{name}-1')


def test_black_box_attacks_lie_between_clean_and_reliable(digits):
    model, images, labels = digits
    report = evaluate_robustness(
        model, images[:30], labels[:30], eps=0.12, protocol='blackbox', transfer_from=Mapped(model)
    )
    for name in ('square', 'transfer'):
        assert report.robust_accuracy <= report.accuracy(name) < report.clean_accuracy - 20
    assert report.flagged == []


def test_autoattack_runs_as_a_protocol():
    model, images = make_linear_model(5), torch.rand(6, 1, 6, 6)
    report = evaluate_robustness(
        model, images, model(images).argmax(1), eps=0.02, protocol='autoattack', checks=False
    )
    assert 0 < report.accuracy('autoattack') == report.robust_accuracy < 100


def test_slow_attack_warns_before_it_starts(monkeypatch):
    class WarningLogged(Exception):
        pass

    def raise_warning(message, *_):
        if 'jsma' in message:
            raise WarningLogged(message)

    monkeypatch.setattr(evaluator, 'print_log', raise_warning)
    images = torch.rand(1, 3, 224, 224).expand(5000, -1, -1, -1)
    with pytest.raises(WarningLogged, match=r'jsma could take [\d.]+ hours for 5000 images'):
        evaluate_robustness(make_linear_model(3, (3, 224, 224)), images, [0] * 5000, attacks='jsma')
