"""The defining property of tensor baseline."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from torch import nn

from fgreg_plugin import UsageError
from fgreg_plugin.nn import set_progress
from fgreg_plugin.nn.dropouts import REGULARISERS, attach
from fgreg_plugin.nn.dropouts.feature_maps import make_filter_kernels
from fgreg_plugin.nn.dropouts.units import compute_cluster_rates


def make_regularizer(name, *args, **options):
    return REGULARISERS[name](*args, **options)


def compute_fraction(mask):
    return mask.float().mean().item()


@pytest.mark.parametrize(
    ('name', 'shared_axes'), [('Dropout', []), ('SpatialDropout', [2, 3]), ('CrossmapDropout', [1])]
)
def test_mask_is_shared_along_the_expected_axes_and_keeps_the_mean(name, shared_axes):
    out = make_regularizer(name, rate=0.25)(torch.ones(500, 16, 4, 4))
    assert [axis for axis in range(4) if (out.std(axis) == 0).all()] == shared_axes
    assert compute_fraction(out == 0) == pytest.approx(0.25, abs=0.02)
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])


def test_unrescaled_dropout_gives_four_times_larger_inference_outputs():
    layer, x = make_regularizer('Dropout', rate=0.75, rescale=False), torch.ones(200, 100)
    assert layer(x).mean() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(layer.eval()(x), x)


def test_late_dropout_starts_at_start_at():
    layer, x = make_regularizer('LateDropout'), torch.ones(100, 100)
    layer.set_progress(14.99 / 90)
    assert torch.equal(layer(x), x)
    layer.set_progress(15 / 90)
    assert compute_fraction(layer(x) == 0) == pytest.approx(0.5, abs=0.02)


def test_biased_dropout_drops_the_stronger_half_less_often_even_with_ties():
    layer, x = make_regularizer('BiasedDropout'), torch.tensor([1.0, -9, 2, 8]).expand(8000, 4)
    out = layer(x)
    assert (out == 0).float().mean(0).tolist() == pytest.approx([0.7, 0.3, 0.7, 0.3], abs=0.02)
    assert out.mean(0) == pytest.approx(x[0], rel=0.06)
    assert (layer.rates(torch.eye(10)) < 0.5).sum(1).tolist() == [5] * 10


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([1e-12, 1, 65536]))
def test_cluster_rates_are_those_of_scikit_learns_k_means_at_any_scale(seed, width, scale):
    points = np.random.default_rng(seed).normal(size=(61, width))
    strength = abs(points).sum(1)
    start = points[strength.argsort()[::20]]
    labels = KMeans(4, init=start, n_init=1, max_iter=9, tol=0).fit(points).labels_
    means = np.array([strength[labels == label].mean() for label in labels])
    expected = 0.8 - 0.6 * (means - means.min()) / np.ptp(means)
    actual = compute_cluster_rates(torch.tensor(points * scale).float(), 4)
    assert actual.numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    'descriptors', [['f'], ['W'], ['dL/dx'], ['dL/dW'], ['f', 'dL/dx'], ['f', 'W']]
)
def test_cluster_dropout_reads_its_descriptors_and_masks_weights_or_features(descriptors):
    model = nn.Sequential(nn.Linear(20, 3))
    (layer,) = attach(model, [dict(type='ClusterDropout', before='0', descriptors=descriptors)])
    weight, x = model[0].weight, torch.rand(1, 20).repeat(4000, 1).requires_grad_()
    if all('dL' in name for name in descriptors):
        assert layer.rates(x, weight).tolist() == pytest.approx([0.5] * 20)
    out = model(x)
    out.square().sum().backward()
    descriptor_values = {
        'f': x.mean(0)[:, None],
        'W': weight.T,
        'dL/dx': x.grad.mean(0)[:, None],
        'dL/dW': weight.grad.T,
    }
    rates = torch.stack(
        [compute_cluster_rates(descriptor_values[name].detach(), 10) for name in descriptors]
    ).mean(0)
    assert layer.rates(x, weight) == pytest.approx(rates, abs=1e-4)

    masks_weight = descriptors in (['W'], ['dL/dW'])
    assert torch.allclose(out, out[0], atol=1e-6) == masks_weight  # one mask for the whole batch
    assert (weight.grad == 0).any() == masks_weight
    if not masks_weight:
        (gradient,) = torch.autograd.grad(model(x).sum(), x)
        assert (gradient == 0).float().mean(0) == pytest.approx(rates, abs=0.04)


def test_cluster_dropout_ignores_an_overflowed_gradient():
    model = nn.Sequential(nn.Linear(20, 3))
    (layer,) = attach(model, [dict(type='ClusterDropout', before='0', descriptors=['dL/dx'])])
    model(torch.rand(8, 20)).sum().backward()
    before = layer.gradient_of_features.clone()
    (model(torch.rand(8, 20)).sum() * torch.inf).backward()
    assert before.any() and torch.equal(layer.gradient_of_features, before)


@pytest.mark.parametrize(('progress', 'rate'), [(0.1, 0), (0.3, 0.2), (0.6, 0.15), (0.9, 0.1)])
def test_guided_dropout_never_drops_the_most_frequent_strength(progress, rate):
    layer, x = make_regularizer('GuidedDropout', 40), torch.ones(2, 40)
    layer.strength.data = torch.cat([torch.full((10,), 0.05), torch.linspace(0.2, 1, 30)])
    layer.set_progress(progress)
    dropped = torch.stack([layer(x) == 0 for _ in range(150)])
    assert not dropped[..., :10].any()
    assert compute_fraction(dropped[..., 10:]) == pytest.approx(rate, abs=0.02)
    assert torch.equal(dropped[:, 0], dropped[:, 1])
    assert torch.equal(layer.eval()(x), x * layer.strength)


def test_adl_erases_each_samples_peak_or_weights_by_importance():
    x = (torch.rand(3, 4, 5, 5) * torch.tensor([1, 5, 9.0])[:, None, None, None]).requires_grad_()
    attention = x.mean(1, keepdim=True)
    erased = torch.stack([tensor * (a < 0.9 * a.max()) for tensor, a in zip(x, attention)])
    weighted = x * attention.sigmoid()
    outs = [make_regularizer('ADL')(x) for _ in range(400)]
    assert np.mean([torch.equal(out, erased) for out in outs]) == pytest.approx(0.75, abs=0.06)
    out = next(out for out in outs if not torch.equal(out, erased))
    assert torch.equal(out, weighted)
    assert torch.allclose(*(torch.autograd.grad(tensor.sum(), x)[0] for tensor in (out, weighted)))


def test_disout_replaces_a_growing_number_of_blocks_by_scaled_noise():
    next_convolution, x = nn.Conv2d(8, 4, 1), 1 + torch.rand(400, 8, 12, 12)
    next_convolution.weight.data[:] = torch.linspace(0.1, 0.8, 8)[:, None, None]
    layer = make_regularizer('Disout', next_convolution, block_size=3)
    assert torch.equal(layer(x), x)
    for progress in (0.5, 1):
        layer.set_progress(progress)
        out = layer(x)
        replaced = out < x
        assert compute_fraction(replaced) == pytest.approx(0.09 * progress, rel=0.1)
    assert (ndimage.binary_opening(replaced, np.ones((1, 1, 3, 3))) == replaced.numpy()).all()
    restored = out * compute_fraction(~replaced)
    assert torch.allclose(restored[~replaced], x[~replaced])
    deviations = [restored[:, channel][replaced[:, channel]].std().item() for channel in range(8)]
    assert deviations == pytest.approx(
        5 * 0.1 * np.linspace(0.1, 0.8, 8) * x.std().item(), rel=0.05
    )


@pytest.mark.parametrize('shape', [(3, 200, 2, 2), (3, 30, 7, 7)])
def test_fdd_drops_isolated_channels_most_often(shape):
    x = torch.randn(shape).relu()
    for maps, rates in zip(x, make_regularizer('FDD').rates(x)):
        projections = PCA(2, svd_solver='full').fit_transform(maps.flatten(1).double())
        cells = np.minimum(5 * (projections - projections.min(0)) // np.ptp(projections, axis=0), 4)
        density = (cells[:, None] == cells).all(2).sum(1)
        assert rates.flatten() == pytest.approx(0.9 - 0.8 * density / density.max(), abs=1e-6)
    assert make_regularizer('FDD').rates(torch.zeros(shape)).unique().tolist() == pytest.approx(
        [0.1]
    )


def test_r_drop_is_the_symmetric_kl_divergence():
    first, second = torch.randn(2, 6, 5).log_softmax(2)
    both = sum(
        F.kl_div(a, b, log_target=True, reduction='sum')
        for a, b in ((first, second), (second, first))
    )
    for reduction, count in (('sum', 1), ('mean', 6)):
        actual = make_regularizer('RDrop', 'head', reduction=reduction).disagreement(
            first + 3, second
        )
        assert actual == pytest.approx(0.3 * both / 2 / count)


@pytest.mark.parametrize('metric', ['max_activation', 'bilinear_pooling'])
def test_channel_drop_block_drops_one_group_of_similar_channels(metric):
    x = torch.full((60, 20, 9, 9), 0.01)
    for channel in range(20):
        row, column = [(1, 1), (1, 6), (6, 1), (6, 6)][channel % 4]
        x[:, channel, row : row + 3, column : column + 3] = 1 + channel
    out = make_regularizer('ChannelDropBlock', metric=metric, rate=0.25)(x)
    groups = {tuple(tensor.nonzero()[:, 0].tolist()) for tensor in out.amax((2, 3)) == 0}
    assert groups == {tuple(range(first, 20, 4)) for first in range(4)}
    assert torch.allclose(out[out > 0], x[out > 0] / 0.75)


def test_focused_dropout_keeps_the_strongest_channels_area_and_adds_decay():
    x, weight = torch.full((2, 3, 1, 4), 0.5), nn.Parameter(torch.tensor([2.0]))
    x[0, 1, 0], x[1, 2, 0] = torch.tensor([10, 7, 2, 1]), torch.tensor([1, 2, 7, 10])
    focused = x * torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])[:, None, None]
    layer, active = make_regularizer('FocusedDropout'), []
    for _ in range(500):
        out = layer(x)
        active.append(not torch.equal(out, x))
        assert torch.equal(out, focused) == active[-1]
        (decay,) = torch.autograd.grad(layer.penalty([weight]), weight)
        assert decay.item() == pytest.approx(5e-4 * 2 * active[-1])
    assert np.mean(active) == pytest.approx(0.1, abs=0.04)


def test_frequency_kernels_equal_those_of_the_authors_code():
    laplacians = make_filter_kernels('laplacian', np.array([0.5, 1]))[:, [1, 0, 0], [1, 1, 0]]
    assert laplacians.ravel() == pytest.approx([4.186, -0.567, -0.23, 0.452, 0.137, 0], abs=1e-3)
    gabor = make_filter_kernels('gabor', np.array([0.5])).ravel()
    assert gabor == pytest.approx([-0.0677, 1, -0.0677] * 3, abs=1e-4)


def test_frequency_dropout_draws_once_an_epoch_for_each_block_and_filters_at_inference():
    layers = [
        make_regularizer('FrequencyDropout', 300, path)
        for path in ('a.conv1', 'a.conv2', 'b.conv1')
    ]
    unfiltered = set()
    for epoch in range(12):
        for layer in layers:
            layer.set_progress(0, epoch)
        first, second, other = (layer.kernels.clone() for layer in layers)
        layers[0].set_progress(0.5, epoch)
        assert torch.equal(layers[0].kernels, first) and torch.equal(first, second)
        assert not torch.equal(first, other)
        fractions = [
            compute_fraction((tensor != 0).sum((1, 2, 3)) == 1) for tensor in (first, other)
        ]
        assert fractions[0] == pytest.approx(fractions[1], abs=0.13)  # the same family
        unfiltered.add(min((0.4, 0.5, 0.8), key=lambda p: abs(p - np.mean(fractions))))
    assert unfiltered == {0.4, 0.5, 0.8}
    x = torch.rand(1, 300, 5, 5)
    expected = [ndimage.correlate(m, k[0], mode='constant') for m, k in zip(x[0], first)]
    assert layers[0].eval()(x)[0].numpy() == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize(
    ('entry', 'message'),
    [
        (dict(type='Dropuot', after='conv'), 'type must be one of .*Dropout'),
        (dict(type='Dropout'), 'needs a location'),
        (dict(type='Dropout', after='cnov'), 'the model has conv, flat, fc'),
        (dict(type='Dropout', after='container'), 'never called'),
        (dict(type='Dropout', after='conv', p=0.1), 'takes rate, rescale; not p'),
        (dict(type='Dropout', after='conv', rate=1), r'rate must be in \[0, 1\)'),
        (dict(type='ADL', before='fc'), r'needs feature maps .* got \(2, 4\)'),
        (dict(type='ClusterDropout', before='conv'), 'needs a Linear'),
        (dict(type='GuidedDropout', after='flat'), 'Set channels'),
    ],
)
def test_attach_names_the_invalid_setting(entry, message):
    model = nn.ModuleDict(
        dict(
            conv=nn.Conv2d(1, 4, 3),
            flat=nn.Flatten(),
            fc=nn.Linear(4, 2),
            container=nn.ModuleList(),
        )
    )
    with pytest.raises(UsageError, match=message):
        attach(model, [entry])
        model.fc(model.flat(model.conv(torch.rand(2, 1, 3, 3))))


def test_registered_type_names_are_stable():
    expected = """ADL BiasedDropout ChannelDropBlock ClusterDropout CrossmapDropout Disout Dropout
        FDD FocusedDropout FrequencyDropout GuidedDropout LateDropout RDrop SpatialDropout"""
    assert set(REGULARISERS) == set(expected.split())


@pytest.mark.parametrize('name', ['LateDropout', 'Disout', 'GuidedDropout', 'FrequencyDropout'])
def test_scheduled_regularizer_raises_after_a_step_without_progress(name):
    model, x = nn.ModuleDict(dict(conv=nn.Conv2d(1, 4, 3))), torch.rand(2, 1, 9, 9)
    model.regularisers = attach(model, [dict(type=name, after='conv')])
    for _ in range(2):
        model.conv(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(UsageError, match=f'{name} depends on the training progress'):
        model.conv(x)
    set_progress(model, 0.5)
    assert model.conv(x).shape == (2, 4, 7, 7)
