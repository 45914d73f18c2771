import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgreg_plugin.nn import partial_swap


def draw_source_rows(batch_size, width, ratio):
    """Return the source row of each element of a swapped batch."""
    return partial_swap(torch.arange(float(batch_size))[:, None].expand(-1, width), ratio)


@given(batch_size=st.integers(2, 9), seed=st.integers(0, 999))
def test_each_sample_takes_from_exactly_one_other(batch_size, seed):
    torch.manual_seed(seed)
    for row, source_rows in enumerate(draw_source_rows(batch_size, 200, (0.3, 0.5))):
        assert len(set(source_rows.tolist())) == 2
        assert row in source_rows


def test_each_sample_draws_its_own_swapped_fraction():
    is_swapped = draw_source_rows(400, 5000, (0.3, 0.5)) != torch.arange(400)[:, None]
    fractions = is_swapped.float().mean(1)
    assert 0.27 < fractions.min() < 0.32
    assert 0.48 < fractions.max() < 0.53
    assert fractions.mean() == pytest.approx(0.4, abs=0.01)
    # A mask shared by the batch would swap some elements always and others never.
    assert is_swapped.float().mean(0).std() < 0.04


def test_partners_are_uniform_and_independent():
    partners = torch.stack([draw_source_rows(4, 1, (1, 1))[:, 0] for _ in range(900)])
    assert partners[:, 0].long().bincount().tolist() == pytest.approx([0, 300, 300, 300], abs=45)
    assert (partners[:, 0] == partners[:, 1]).any(), 'a permutation never fractions a partner'


def test_batch_of_one_is_unchanged():
    features = torch.rand(1, 9)
    assert torch.equal(partial_swap(features, (1, 1)), features)
