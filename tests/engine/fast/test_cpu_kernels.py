"""PyTorch's direct convolution in float64 is the oracle."""

import ctypes
import platform
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fgreg_plugin.engine.fast import cpu_kernels
from fgreg_plugin.engine.fast.cpu_kernels import replace_convolutions


@pytest.fixture(autouse=True)
def _avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'AVX2')
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 1)


def make_inputs(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()


def uses_winograd(outputs):
    return 'Winograd' in outputs.grad_fn.name()


def compute_gradients(conv, inputs, *, penalize):
    outputs = conv(inputs)
    loss = outputs.clone().relu_().square().sum()
    if penalize:
        loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
    return outputs, *torch.autograd.grad(loss, [inputs, *conv.parameters()])


@pytest.mark.parametrize(
    ('shape', 'bias', 'penalize'),
    [
        ((15, 96, 14, 15), True, False),
        ((6, 72, 16, 20), False, False),
        ((6, 72, 16, 20), True, True),
    ],
)
def test_winograd_matches_direct_outputs_and_gradients(shape, bias, penalize):
    conv, inputs = nn.Conv2d(shape[1], 88, 3, padding=1, bias=bias), make_inputs(*shape)
    expected = compute_gradients(deepcopy(conv).double(), inputs.double(), penalize=penalize)
    with replace_convolutions(conv):
        actual = compute_gradients(conv, inputs, penalize=penalize)
    assert uses_winograd(actual[0])
    for tensor, reference in zip(actual, expected, strict=True):
        assert (tensor - reference).norm() < (1e-3 if penalize else 2e-5) * reference.norm()


def test_winograd_is_limited_to_training_and_leaves_no_trace():
    conv, inputs = nn.Conv2d(64, 64, 3, padding=1), make_inputs(6, 64, 16, 16)
    with replace_convolutions(conv):
        assert uses_winograd(conv(inputs))
        assert type(deepcopy(conv)) is nn.Conv2d
        assert not uses_winograd(conv.eval()(inputs))
        conv.stride = (2, 2)
        assert conv.train()(inputs).shape == (6, 64, 8, 8)
    assert type(conv) is nn.Conv2d


@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='configures glibc')
@pytest.mark.parametrize(('limit', 'is_retained'), [('max', True), ('1000000', False)])
def test_activations_stay_in_heap_only_if_memory_is_ample(
    limit, is_retained, tmp_path, monkeypatch
):
    def is_mapped_separately():
        block = torch.empty(2**31, dtype=torch.uint8)  # never touched, and larger than any gap
        return ctypes.c_size_t.in_dll(libc, '__curbrk').value < block.data_ptr()

    libc = ctypes.CDLL(None)
    (tmp_path / 'memory.max').write_text(limit)
    monkeypatch.setattr(cpu_kernels, 'CGROUP_LIMIT_FILES', [tmp_path / 'memory.max'])
    monkeypatch.setattr('resource.getrusage', lambda _: SimpleNamespace(ru_maxrss=1000))
    with cpu_kernels.retain_activations() as update_heap:
        update_heap()
        assert is_mapped_separately() != is_retained
    assert is_mapped_separately()


@pytest.mark.parametrize('channel_count', [1, 3, 7])
def test_narrow_strided_1x1_convolution_avoids_buffer_overrun(channel_count):
    conv, inputs = nn.Conv2d(channel_count, 48, 1, (2, 3)), make_inputs(4, channel_count, 57, 56)
    expected = compute_gradients(deepcopy(conv).double(), inputs.double(), penalize=False)
    assert cpu_kernels.has_buffer_overrun(conv)
    with replace_convolutions(conv):
        assert not cpu_kernels.has_buffer_overrun(conv)
        actual = compute_gradients(conv, inputs, penalize=False)
    for tensor, reference in zip(actual, expected, strict=True):
        assert (tensor - reference).norm() < 2e-5 * reference.norm()
