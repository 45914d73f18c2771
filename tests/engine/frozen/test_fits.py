import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fgreg_plugin.engine.frozen.cross_validation import CrossValidation
from fgreg_plugin.engine.frozen.image_table import ImageTable
from fgreg_plugin.engine.frozen.label_noise import infer_true_classes
from fgreg_plugin.engine.frozen.linear_fits import fit_discriminant, fit_probe, split_linear_map
from fgreg_plugin.engine.frozen.mid_ensemble import MidEnsemble
from fgreg_plugin.evaluation.estimate import estimate_accuracy
from fgreg_plugin.nn.sps import MidBranch


@pytest.fixture
def blobs():
    labels = torch.arange(60) % 3
    return (torch.randn(3, 8)[labels] + 2 * torch.randn(60, 8)) * torch.rand(8) + 5, labels


def test_the_discriminant_equals_scikit_learns(blobs):
    features, labels = blobs
    oracle = LinearDiscriminantAnalysis(
        'lsqr', covariance_estimator=ShrunkCovariance(shrinkage=0.3)
    )
    expected = oracle.fit(features.double(), labels).predict_proba(features.double())
    actual = fit_discriminant(features, labels, torch.ones(60), 3, 8).compute_logits(features)
    np.testing.assert_allclose(actual.softmax(1), expected, atol=1e-3)


def test_the_probe_equals_scikit_learns(blobs):
    (features, labels), weights = blobs, torch.rand(60) + 0.5
    scaled = StandardScaler().fit(features, sample_weight=weights).transform(features)
    expected = LogisticRegression(tol=1e-8).fit(scaled, labels, weights).predict_proba(scaled)
    actual = fit_probe(features, labels, weights, 3).compute_logits(features)
    np.testing.assert_allclose(actual.softmax(1), expected, atol=5e-3)


@pytest.mark.parametrize('fit', [fit_discriminant, fit_probe])
def test_a_weight_counts_as_repetition_and_an_absent_class_never_wins(blobs, fit):
    (features, labels), counts = blobs, torch.arange(60) % 4 + 1
    weighted = fit(features, labels, counts.float(), 4).compute_logits(features)
    repeated = [tensor.repeat_interleave(counts, 0) for tensor in blobs]
    expected = fit(*repeated, torch.ones(len(repeated[0])), 4).compute_logits(features)
    torch.testing.assert_close(weighted.softmax(1), expected.softmax(1), atol=5e-3, rtol=0)
    assert weighted.argmax(1).max() == 2


def test_the_parts_of_a_map_add_up_and_each_classifies_alone():
    labels, weights = torch.arange(90) % 3, torch.ones(90)
    blocks = [3 * torch.randn(3, width)[labels] + torch.randn(90, width) + 20 for width in (8, 6)]
    whole = fit_discriminant(torch.cat(blocks, 1), labels, weights, 3)
    parts = split_linear_map(whole, blocks, labels, weights)
    logits = [part.compute_logits(block) for part, block in zip(parts, blocks)]
    torch.testing.assert_close(
        sum(logits), whole.compute_logits(torch.cat(blocks, 1)), atol=0.01, rtol=0
    )
    assert all((part.argmax(1) == labels).float().mean() > 0.9 for part in logits)


def test_each_copy_has_the_features_and_gradient_of_the_papers_branch():
    ensemble, branch, tokens = MidEnsemble(3, 300, 4), MidBranch(300, 4), torch.randn(5, 9, 300) + 1
    ensemble.fit_projection(torch.randn(500, 300) * torch.rand(300) + 1)
    weight, bias = ensemble.compute_filters(1)
    parameters = {'weight': weight[..., None, None], 'bias': bias}
    responses = torch.func.functional_call(branch.conv, parameters, tokens.mT.unflatten(2, (3, 3)))
    outputs = ensemble.compute_features(tokens)[1], responses.relu().amax((2, 3))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    upstream = torch.randn(5, 300)
    gradients = [torch.autograd.grad(x, [*ensemble.conv.parameters()], upstream) for x in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_held_out_image_gives_its_copy_no_gradient():
    ensemble, weights = MidEnsemble(2, 8, 3), torch.tensor([[0.0, 0], [1, 1]])
    features = ensemble.compute_features(torch.randn(2, 4, 8))
    ensemble.compute_loss(features, torch.tensor([0, 2]), weights).backward()
    assert [bool(part.any()) for part in ensemble.conv.weight.grad.chunk(2)] == [False, True]


def test_a_burst_outvotes_a_label_and_the_model_breaks_a_tie():
    scenes, labels = torch.tensor([0, 0, 0, 1, 1, 2]), torch.tensor([1, 1, 2, 0, 2, 1])
    logits = torch.tensor([[0.0, 0, 0]] * 3 + [[0, 0, 3]] * 2 + [[1, 0, 0]])
    assert infer_true_classes(logits, labels, scenes).argmax(1).tolist() == [1, 1, 1, 2, 2, 1]


def test_the_interval_is_wilsons_and_a_burst_counts_once():
    labels, scenes = np.arange(40) % 2, np.arange(40)
    columns = np.where(scenes < 30, labels, 1 - labels), labels, np.ones(40), scenes, scenes
    estimate = estimate_accuracy(*columns)
    expected = 100 * np.array(binomtest(30, 40).proportion_ci(method='wilson'))
    assert estimate.accuracy == 75
    assert estimate.accuracy_interval == pytest.approx(expected, abs=0.01)
    assert estimate_accuracy(*(np.repeat(column, 5) for column in columns)) == estimate
    low, high = estimate_accuracy(*columns[:4], scenes // 10).accuracy_interval
    assert low < 40 and high > expected[1]  # all errors are at one of four sites


def test_the_interval_of_three_sites_covers_the_true_accuracy():
    random, sites, covered_count = np.random.default_rng(0), np.repeat(range(3), 100), 0
    for _ in range(200):
        is_wrong = random.random(300) > random.beta(8, 2, 3)[sites]
        estimate = estimate_accuracy(is_wrong, 0 * sites, np.ones(300), np.arange(300), sites)
        covered_count += estimate.accuracy_interval[0] < 80 < estimate.accuracy_interval[1]
    assert covered_count >= 180


def test_the_balanced_accuracy_is_the_mean_of_the_classes():
    labels, indices = np.array([0] * 9 + [1]), np.arange(10)
    estimate = estimate_accuracy(np.zeros(10), labels, np.ones(10), indices, indices)
    assert (estimate.accuracy, estimate.balanced_accuracy) == (90, 50)


def test_the_final_models_mean_score_is_near_its_accuracy():
    generator, gaps = torch.Generator().manual_seed(0), []
    for _ in range(8):
        labels = torch.arange(2060) % 6
        means = 0.16 * torch.randn(6, 256, generator=generator)
        features = means[labels] + torch.randn(len(labels), 256, generator=generator)
        scenes, is_unseen = np.arange(60), np.ones(60, bool)
        columns = labels[:60].numpy(), scenes, scenes, scenes // 12, ~is_unseen, is_unseen
        table = ImageTable([], tuple('abcdef'), [], *columns)
        final_map = CrossValidation(table, features[:60], 256).blend()[-1]
        scores, predictions = final_map.compute_logits(features[60:]).softmax(1).max(1)
        gaps.append(scores.mean() - (predictions == labels[60:]).float().mean())
    assert abs(np.mean(gaps)) < 0.02
