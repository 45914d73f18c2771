"""The temperature, the OOD score and the status, on Gaussian classes whose posterior is known."""

import io

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fgreg_plugin.errors import CheckpointError, UsageError
from fgreg_plugin.models import calibration as fitting
from fgreg_plugin.models.calibration import (
    fit_calibration,
    fit_temperature,
    read_calibration,
    serialize_calibration,
)

CLASS_COUNT, WIDTH = 5, 24


def draw_images(count, seed, separation=3.0, first_label=0):
    """Return the exact posterior's logits, the labels and the embeddings.

    Class k has unit variance around `separation` on axis k. The last axes hold far stronger noise.
    """
    random = np.random.default_rng(seed)
    labels = first_label + np.arange(count) % CLASS_COUNT
    embeddings = random.normal(size=(count, WIDTH)) + separation * np.eye(WIDTH)[labels]
    logits = separation * embeddings[:, :CLASS_COUNT]
    embeddings[:, -12:] += 10 * random.normal(size=(count, 1))
    return logits, labels, embeddings


def fit(images, **changes):
    logits, labels, embeddings = images
    arguments = dict(logits=logits, labels=labels, embeddings=embeddings)
    arguments |= dict(weights=np.ones(len(labels)), groups=np.arange(len(labels)))
    arguments |= dict(names=[f'{label}/{index}.jpg' for index, label in enumerate(labels)])
    return fit_calibration(**arguments | changes)


def assess(calibration, images, precision=0.95):
    ood_scores, statuses = calibration.assess(softmax(images[0], 1), images[2], precision)
    return ood_scores, np.array(statuses)


@pytest.mark.parametrize('temperature', [1e-3, 1, 500])
def test_the_temperature_recovers_the_posterior(temperature):
    logits, labels, _ = draw_images(3000, 0, separation=2)
    actual = fit_temperature(torch.tensor(logits * temperature), labels, np.ones(3000))
    assert actual == pytest.approx(temperature, rel=0.1)


def test_wrong_labels_do_not_lower_the_scores_below_the_accuracy():
    logits, labels, _ = draw_images(3000, 0, separation=4)
    given = np.where(np.arange(3000) % 21 == 0, (labels + 1) % CLASS_COUNT, labels)
    scores = softmax(logits / fit_temperature(logits, given, np.ones(3000)), 1)
    assert scores.max(1).mean() == pytest.approx((logits.argmax(1) == labels).mean(), abs=0.025)


@pytest.mark.parametrize('count', [2, 10, 1000])
def test_separated_images_get_the_score_of_the_rule_of_succession(count):
    labels = np.arange(count) % 2
    logits = 7 * np.eye(2)[labels]
    scores = softmax(logits / fit_temperature(logits, labels, np.ones(count)), 1)
    assert 1 - scores.max() == pytest.approx(1 / (count + 1), rel=0.1)


def test_the_temperature_ignores_weights_of_zero_and_accepts_constant_logits():
    logits, labels, _ = draw_images(200, 0)
    expected = fit_temperature(logits[:100], labels[:100], np.ones(100))
    logits[100:] = np.nan
    assert fit_temperature(logits, labels, np.arange(200) < 100) == pytest.approx(expected)
    assert fit_temperature(np.zeros((4, 2)), [0, 1, 0, 1], np.ones(4)) == 1


@pytest.mark.parametrize('precision', [0.9, 0.95, 0.99])
def test_confident_answers_meet_the_precision_on_fresh_images(precision):
    calibration, fresh = fit(draw_images(2000, 0, 2.4)), draw_images(20_000, 1, 2.4)
    is_right = fresh[0].argmax(1) == fresh[1]
    _, statuses = assess(calibration, fresh, precision)
    assert is_right.mean() < 0.88
    assert is_right[statuses == 'confident'].mean() >= precision
    ranked = is_right[np.argsort(-softmax(fresh[0], 1).max(1))]
    best_coverage = (ranked.cumsum() / np.arange(1, 20_001) >= precision).mean()
    assert (statuses == 'confident').mean() > 0.6 * best_coverage
    assert (statuses == 'unknown').mean() == pytest.approx(0.05, abs=0.02)


def test_many_held_out_errors_outweigh_overconfident_scores():
    images, fresh = ((4 * x[0], *x[1:]) for x in (draw_images(5000, seed, 2.4) for seed in (0, 1)))
    is_confident = assess(fit(images), fresh)[1] == 'confident'
    assert is_confident.mean() > 0.5
    assert (fresh[0].argmax(1) == fresh[1])[is_confident].mean() > 0.945


def test_a_near_tie_is_uncertain_even_if_the_model_meets_the_precision_overall():
    _, _, embeddings = images = draw_images(500, 0, separation=4.5)
    scores = [[0.6, 0.4, 0, 0, 0], [0.9, 0.1, 0, 0, 0]]
    assert fit(images).assess(scores, embeddings[:2])[1] == ['uncertain', 'confident']


def test_no_answer_is_confident_without_evidence():
    logits, labels, embeddings = images = draw_images(200, 0, separation=6)
    assert fit(images).get_score_threshold() < 1
    assert fit(images).get_score_threshold(0.999) == np.inf
    shuffled = np.random.default_rng(0).permutation(labels)
    temperature = fit_temperature(logits, shuffled, np.ones(200))
    assert fit((logits / temperature, shuffled, embeddings)).get_score_threshold() == np.inf
    with pytest.raises(UsageError, match=r'`precision`.*got 95'):
        fit(images).get_score_threshold(95)


def test_the_frames_of_a_burst_are_one_observation():
    images, fresh = draw_images(200, 0), draw_images(2000, 1)
    bursts = fit([x.repeat(8, 0) for x in images], groups=np.arange(200).repeat(8))
    assert (assess(bursts, fresh)[1] == 'unknown').mean() < 0.1
    assert bursts.precisions.max() == pytest.approx(fit(images).precisions.max(), abs=0.001)


def test_only_held_out_images_set_the_thresholds():
    logits, labels, embeddings = draw_images(1000, 0, separation=2)
    is_held_out = np.arange(1000) >= 800
    expected = fit((logits, labels, embeddings), is_held_out=is_held_out)
    logits[:800] = 20 * np.eye(CLASS_COUNT)[labels[:800]]
    actual = fit((logits, labels, embeddings), is_held_out=is_held_out)
    assert actual.score_thresholds.tolist() == expected.score_thresholds.tolist()
    assert len(actual.names) == 1000


@pytest.mark.parametrize('max_rank', [8, WIDTH])
def test_the_ood_score_separates_other_classes_despite_shared_noise(max_rank, monkeypatch):
    monkeypatch.setattr(fitting, 'MAX_RANK', max_rank)
    calibration = fit(draw_images(300, 0, separation=6))
    known, unknown = (assess(calibration, draw_images(300, 1, 6, first)) for first in (0, 5))
    assert roc_auc_score(np.arange(600) >= 300, [*known[0], *unknown[0]]) > 0.95
    assert (unknown[1] == 'unknown').mean() > 0.7


def test_only_the_given_channels_are_compared():
    images, fresh = draw_images(100, 0), draw_images(10, 1)
    calibration = fit(images, channels=slice(0, 12))
    expected = fit((*images[:2], images[2][:, :12])).index.compute_ood_scores(fresh[2][:, :12])
    assert assess(calibration, fresh)[0] == pytest.approx(expected)


def test_an_edited_training_image_is_nearest_to_its_original():
    _, labels, embeddings = images = draw_images(100, 0)
    calibration = fit(images, weights=np.arange(100) != 7, groups=np.arange(100) // 10)
    for index in (0, 8, 99):
        nearest = calibration.find_nearest(embeddings[index] + 0.01)
        assert calibration.names[nearest[0]] == f'{labels[index]}/{index}.jpg'
        assert len(nearest) == 10 * CLASS_COUNT  # one for each group and label
    assert '2/7.jpg' not in calibration.names


@pytest.mark.filterwarnings('error')
@pytest.mark.parametrize('count', [1, 2, 5])
@pytest.mark.parametrize('scale', [0, 1])
def test_tiny_or_constant_data_gives_finite_scores(count, scale):
    logits, labels, embeddings = draw_images(count, 0)
    calibration = fit((logits, labels, scale * embeddings))
    ood_scores, statuses = assess(calibration, draw_images(10, 1))
    assert np.isfinite(ood_scores).all() and 'confident' not in statuses


def test_the_stored_form_is_small_loads_safely_and_keeps_rare_classes(monkeypatch):
    monkeypatch.setattr(fitting, 'MAX_REFERENCES', 100)
    images, fresh = draw_images(20_000, 0), draw_images(50, 1)
    images[1][images[1] == 4] = 3
    images[1][4] = 4
    calibration = fit(images, names=[f'/home/ada/birds/{index}.jpg' for index in range(20_000)])
    torch.save({'calibration': serialize_calibration(calibration)}, buffer := io.BytesIO())
    assert buffer.tell() < 25_000 and b'ada/' not in buffer.getvalue()
    content = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    loaded = read_calibration(content)
    assert '4.jpg' in loaded.names and loaded.names == calibration.names
    for actual, expected in zip(assess(loaded, fresh), assess(calibration, fresh)):
        assert actual.tolist() == expected.tolist()

    assert read_calibration({}) is None
    with pytest.raises(CheckpointError, match='Upgrade'):
        read_calibration({'calibration': content['calibration'] | {'format_version': 2}})
    with pytest.raises(CheckpointError, match='cannot be read'):
        read_calibration({'calibration': {'format_version': 1}})
