import numpy as np
import pytest
from scipy.stats import binomtest

from fgreg_plugin.proportions import compute_effective_count, compute_wilson_interval


def test_wilson_interval_matches_published_values():
    expected = (25.53, 36.62)  # Newcombe, 1998
    assert 100 * compute_wilson_interval(81 / 263, 263) == pytest.approx(expected, abs=0.01)
    assert 100 * compute_wilson_interval(0, 20) == pytest.approx((0, 16.11), abs=0.01)


def test_wilson_interval_matches_scipy():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 300, 40)
    successes = np.r_[0, counts[1], generator.integers(0, counts[2:] + 1)]
    expected = [binomtest(k, n).proportion_ci(method='wilson') for k, n in zip(successes, counts)]
    actual = compute_wilson_interval(successes / counts, counts).T
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    assert (actual[0, 0], actual[1, 1]) == (0, 1)


@pytest.mark.parametrize(('weights', 'expected'), [([3, 3, 0], 2), ([1, 3], 1.6), ([0, 0], 0)])
def test_effective_count_follows_kish(weights, expected):
    assert compute_effective_count(np.array(weights)) == pytest.approx(expected)
