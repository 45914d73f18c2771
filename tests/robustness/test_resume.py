import weakref

import pytest
import torch

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.attacks import cascade
from fgreg_plugin.robustness.attack_runner import AttackRunner

from ..helpers import Mapped

OPTIONS = {'eps': 0.15, 'batch_size': 5, 'attacks': 'pgd', 'checks': False}


@pytest.fixture(autouse=True)
def _shorten_square_stage(monkeypatch):
    monkeypatch.setattr(cascade, 'SQUARE_QUERIES', 5)  # the batches here are tiny, and so slow


@pytest.fixture
def attacked_indices(monkeypatch):
    """The indices of the images that get attacked."""
    indices, run_attacks = [], AttackRunner.run_attacks

    def record_call(self, batch, results, on_step):
        indices.extend(result.index for result in results)
        run_attacks(self, batch, results, on_step)

    monkeypatch.setattr(AttackRunner, 'run_attacks', record_call)
    return indices


def test_interrupted_evaluation_resumes(digits, attacked_indices, tmp_path):
    model, images, labels = digits

    def iterate_batches(stop=None):
        for start in range(0, 100, 10):
            if start == stop:
                raise KeyboardInterrupt
            yield images[start : start + 10], labels[start : start + 10]

    expected = evaluate_robustness(model, iterate_batches(), **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        evaluate_robustness(model, iterate_batches(stop=90), resume_dir=tmp_path, **OPTIONS)
    (cache_path,) = tmp_path.iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-20])  # killed while writing image 79
    attacked_indices.clear()
    report = evaluate_robustness(model, iterate_batches(), resume_dir=tmp_path, **OPTIONS)
    assert attacked_indices == list(range(79, 100))
    assert report.figures == expected.figures


def test_stale_results_are_not_reused(digits, attacked_indices, tmp_path):
    model, images, labels = digits[0], digits[1][:10], digits[2][:10]

    def count_attacked(model=model, images=images, **changes):
        attacked_indices.clear()
        evaluate_robustness(model, images, labels, resume_dir=tmp_path, **OPTIONS | changes)
        return len(attacked_indices)

    edited = images.clone()
    edited[3, 0, 0, 0] = 0.01
    assert (
        count_attacked(),
        count_attacked(),
        count_attacked(batch_size=9),
        count_attacked(images=edited),
    ) == (
        10,
        0,
        0,
        1,
    )
    assert count_attacked(eps=0.2) == count_attacked(seed=1) == 10
    assert count_attacked(model=Mapped(model, after=lambda logits: 2 * logits)) == 10


def test_change_that_keeps_weights_and_clean_outputs_is_noticed(digits, attacked_indices, tmp_path):
    model, images, labels = digits[0], (digits[1][:5] * 255).round() / 255, digits[2][:5]

    def round_pixels(x):
        return (x * 255).round() / 255

    def round_with_gradient(x):
        return round_pixels(x).detach() + (x - x.detach())

    counts = []
    for preprocess in (round_pixels, round_with_gradient, torch.clone, round_with_gradient):
        attacked_indices.clear()
        options = dict(eps=0.3, checks=False, resume_dir=tmp_path)
        evaluate_robustness(Mapped(model, preprocess), images, labels, **options)
        counts.append(len(attacked_indices))
    assert counts == [5, 5, 5, 0]


def test_finished_groups_are_freed(digits, monkeypatch):
    model, images, labels = digits
    groups, live_counts, run_attacks = [], [], AttackRunner.run_attacks

    def record_call(self, batch, results, on_step):
        groups.append(weakref.ref(batch.images))
        live_counts.append(sum(len(group()) for group in groups if group() is not None))
        run_attacks(self, batch, results, on_step)

    monkeypatch.setattr(AttackRunner, 'run_attacks', record_call)
    evaluate_robustness(model, [(images, labels)] * 4, eps=0.5, batch_size=5, checks=False)
    assert live_counts == [40] * 10


def test_only_the_examples_that_are_shown_are_kept(digits):
    model, images, labels = digits
    report = evaluate_robustness(
        model, images[:20], labels[:20], eps=0.5, batch_size=1, checks=False
    )
    fooled = [image.index for image in report.images if image.prediction == image.label]
    assert len(fooled) > 6
    assert [image.index for image in report.images if image.example] == fooled[:6]
