from copy import deepcopy
from unittest.mock import patch

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fgreg_plugin.optimization import convolutions
from fgreg_plugin.optimization.convolutions import fold_batch_norm, optimize_convolutions
from fgreg_plugin.optimization.frozen_model import backpropagate
from fgreg_plugin.optimization.initialization import SkipParameterInitialization
from fgreg_plugin.optimization.isolation import disable_tf32
from fgreg_plugin.optimization.out_of_memory import BatchSplitter


def assert_same_function(rewritten, model, images):
    """Compare values and gradients, with a next layer that works in place."""
    weights = torch.randn_like(model(images))
    actual_values, expected_values = (
        backpropagate(item, images, lambda inputs: inputs.mul_(weights))
        for item in (rewritten, model)
    )
    for actual, expected in zip(actual_values, expected_values):
        torch.testing.assert_close(
            actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=0
        )


@given(st.integers(1, 9), st.integers(1, 23), st.integers(1, 23), st.booleans())
def test_winograd_matches_direct_convolution(count, height, width, bias):
    torch.manual_seed(0)
    conv, inputs = nn.Conv2d(5, 3, 3, padding=1, bias=bias), torch.randn(count, 5, height, width)
    with patch.object(convolutions, 'is_winograd_faster', return_value=True) as predicate:
        assert_same_function(optimize_convolutions(deepcopy(conv)), conv, inputs)
    assert predicate.called


@pytest.mark.parametrize(
    ('channels', 'options'),
    [
        (1, dict(kernel_size=4, stride=2, padding=1)),
        (3, dict(kernel_size=7, stride=2, padding=3)),
        (3, dict(kernel_size=4, stride=4)),  # leaves the last rows unread
        (3, dict(kernel_size=(1, 3), stride=(2, 1), padding=(0, 2))),
        (3, dict(kernel_size=3, padding='same')),
        (3, dict(kernel_size=3, padding=1, padding_mode='reflect')),
        (3, dict(kernel_size=3, dilation=2)),
        (3, dict(kernel_size=3, groups=3)),
        (8, dict(kernel_size=(11, 14))),
        (8, dict(kernel_size=(11, 14), padding=1)),
    ],
)
def test_other_convolutions_keep_their_values_and_gradients(channels, options):
    torch.manual_seed(0)
    conv, inputs = nn.Conv2d(channels, 6, **options), torch.randn(2, channels, 11, 14)
    assert_same_function(optimize_convolutions(deepcopy(conv)), conv, inputs)


def test_folding_keeps_activations_of_timm_norms():
    torch.manual_seed(0)
    model, images = timm.create_model('test_efficientnet'), torch.rand(4, 3, 32, 32)
    model(images)  # so that the norms have statistics to fold
    folded = fold_batch_norm(deepcopy(model.eval()))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    assert_same_function(folded, model, images)


@pytest.mark.parametrize('precision', ['highest', 'high', 'medium'])
def test_disable_tf32_keeps_legacy_flags_usable_and_restores_them(precision):
    cudnn = torch.backends.cudnn
    torch.set_float32_matmul_precision(precision)
    try:
        with disable_tf32('cuda'):
            with cudnn.flags(enabled=False):
                assert not cudnn.enabled
            assert not cudnn.allow_tf32
            assert not torch.backends.cuda.matmul.allow_tf32
        assert cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision('highest')


@given(st.integers(1, 40), st.lists(st.integers(0, 40), min_size=1, max_size=3))
def test_batch_splitter_covers_every_row_once_within_the_limit(row_limit, row_counts):
    def select_rows(rows):
        if rows.stop - rows.start > row_limit:
            raise RuntimeError('MPS backend out of memory')
        return range(rows.start, rows.stop)

    splitter = BatchSplitter((messages := []).append)
    for row_count in row_counts:
        chunks = splitter.map_chunks(select_rows, row_count)
        assert [row for chunk in chunks for row in chunk] == list(range(row_count))
    assert bool(messages) == (max(row_counts) > row_limit)
    assert len(messages) == len(set(messages))  # a size that failed is not tried again


def test_batch_splitter_does_not_retry_other_errors():
    with pytest.raises(RuntimeError, match='shape'):
        BatchSplitter(pytest.fail).map_chunks(lambda _: torch.ones(2).view(3), 8)


def test_skipped_initialization_draws_only_the_buffers():
    torch.manual_seed(0)
    expected = torch.randn(3)
    torch.manual_seed(0)
    with SkipParameterInitialization():
        layer = torch.nn.Conv2d(2, 2, 3)
        torch.nn.init.kaiming_normal_(layer.weight)
        timm.layers.trunc_normal_(layer.weight)
        layer.register_buffer('projection', torch.empty(3).normal_(), persistent=False)
    assert torch.equal(layer.projection, expected)
