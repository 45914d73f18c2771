"""Replaces the convolutions and the memory allocation that dominate a training step on a CPU."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...optimization.convolutions import (
    INPUT_MATRIX,
    KERNEL_MATRIX,
    OUTPUT_MATRIX,
    TILES_PER_PASS,
    convolve_winograd,
    transform_kernel,
)

# The options of `mallopt`, with their values in a warmed-up process and for retaining memory.
MALLOC_OPTIONS = {
    1: (128, 0),  # M_MXFAST: small free blocks would keep large ones from merging
    -1: (2**26, -1),  # M_TRIM_THRESHOLD
    -3: (2**25, 2**25),  # M_MMAP_THRESHOLD, which `mallopt` stops from adapting
    -4: (2**16, 0),  # M_MMAP_MAX
}
CGROUP_LIMIT_FILES = ('/sys/fs/cgroup/memory.max', '/sys/fs/cgroup/memory/memory.limit_in_bytes')
# With fewer channels or tiles, Winograd's transforms cost more than they save. Wider vector units
# speed up the direct convolution, but not the transforms' memory traffic.
MIN_CHANNELS = {'AVX2': 64, 'AVX512': 128}
MIN_TILES = 96
MAX_THREADS = 4  # a pass over `TILES_PER_PASS` tiles is too small to occupy more


def _compute_weight_gradient(inputs: Tensor, output_gradient: Tensor) -> Tensor:
    """Return G^T [sum of (B^T d B) * (A dY A^T)] G, the derivative of `convolve_winograd`."""
    in_channels, height, width = inputs.shape[1:]
    out_channels, right, bottom = output_gradient.shape[1], -width % 4, -height % 4
    total = inputs.new_zeros(36, out_channels, in_channels)
    chunk_size = max(16 * TILES_PER_PASS // ((height + bottom) * (width + right)), 1)
    chunks = (tensor.permute(0, 2, 3, 1).split(chunk_size) for tensor in (inputs, output_gradient))
    for maps, gradient in zip(*chunks):
        maps = F.pad(maps, (0, 0, 1, right + 1, 1, bottom + 1)).unfold(1, 6, 4).unfold(2, 6, 4)
        if right or bottom:
            gradient = F.pad(gradient, (0, 0, 0, right, 0, bottom))
        gradient = gradient.unfold(1, 4, 4).unfold(2, 4, 4)
        maps = INPUT_MATRIX @ maps.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        gradient = OUTPUT_MATRIX.T @ gradient.permute(4, 5, 0, 1, 2, 3).reshape(16, -1)
        total.baddbmm_(gradient.view(36, -1, out_channels).mT, maps.view(36, -1, in_channels))
    taps = (KERNEL_MATRIX.T / 24**2) @ total.flatten(1)
    return taps.view(3, 3, out_channels, in_channels).permute(2, 3, 0, 1)


class _WinogradConvolution(torch.autograd.Function):
    """A 3x3 convolution with stride 1 and padding 1, whose three products all use F(4x4, 3x3)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return convolve_winograd(inputs, transform_kernel(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        (inputs, weight), is_needed = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # `create_graph`, as in a gradient penalty
            geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            backward = torch.ops.aten.convolution_backward
            return backward(gradient, inputs, weight, [len(weight)], *geometry, is_needed)
        transposed = weight.flip(2, 3).transpose(0, 1)
        return (
            convolve_winograd(gradient, transform_kernel(transposed)) if is_needed[0] else None,
            _compute_weight_gradient(inputs, gradient) if is_needed[1] else None,
            gradient.sum((0, 2, 3)) if is_needed[2] else None,
        )


class _WinogradConv2d(nn.Conv2d):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copy as a plain `Conv2d`, which `FrozenModel` optimizes for constant weights."""
        return object.__new__, (nn.Conv2d,), self.__getstate__()

    def _is_winograd_faster(self, maps: Tensor) -> bool:
        count, channels, height, width = maps.shape
        tile_count = -(-height // 4) * -(-width // 4)
        useful_channels = min(channels, self.out_channels) * height * width / (16 * tile_count)
        min_channels = MIN_CHANNELS.get(torch.backends.cpu.get_cpu_capability(), torch.inf)
        is_large = count * tile_count >= MIN_TILES and useful_channels >= min_channels
        return is_large and torch.get_num_threads() <= MAX_THREADS

    def forward(self, maps: Tensor) -> Tensor:
        if (
            self.training  # evaluation must give the scores of the saved model
            and not (torch.compiler.is_compiling() or torch.is_autocast_enabled('cpu'))
            and self.stride == self.padding == self.dilation == (1, 1)
            and (self.groups, self.padding_mode) == (1, 'zeros')
            and (maps.dtype, maps.ndim) == (torch.float32, 4)
            and maps.stride(1) == 1  # channels last, which is the format of the result
            and self._is_winograd_faster(maps)
        ):
            return _WinogradConvolution.apply(maps, self.weight, self.bias)
        return super().forward(maps)


class _DepthwiseConv2d(nn.Conv2d):
    """Stays in fp32 under autocast: in bf16 its gradient would make a MobileNet slower overall."""

    def forward(self, maps: Tensor) -> Tensor:
        with torch.autocast('cpu', enabled=False):
            return super().forward(maps.to(self.weight.dtype)).to(maps.dtype)


class _SubsamplingConv2d(nn.Conv2d):
    """Computes a strided 1x1 convolution with stride 1, which avoids `has_buffer_overrun`."""

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps[..., :: self.stride[0], :: self.stride[1]]
        return F.conv2d(maps, self.weight, self.bias, groups=self.groups)


def has_buffer_overrun(conv: nn.Conv2d) -> bool:
    """Return whether oneDNN's weight gradient overruns with channels last (oneDNN issue 6035)."""
    block_size = 16 if torch.cpu._is_avx512_supported() else 8
    is_strided_1x1 = conv.kernel_size == (1, 1) and conv.stride != (1, 1)
    is_narrow = conv.weight.is_cpu and conv.in_channels // conv.groups < block_size
    return is_strided_1x1 and is_narrow and type(conv) is not _SubsamplingConv2d


@contextmanager
def replace_convolutions(model: nn.Module) -> Iterator[None]:
    """Switch the classes of depthwise, 3x3 and narrow 1x1 convolutions in this block."""
    try:
        for conv in model.modules():
            if type(conv) is not nn.Conv2d:
                continue
            if conv.groups == conv.in_channels > 1:
                conv.__class__ = _DepthwiseConv2d  # unlike a replaced method, it follows a copy
            elif conv.kernel_size == (3, 3):
                conv.__class__ = _WinogradConv2d
            elif has_buffer_overrun(conv) and conv.padding == (0, 0):
                conv.__class__ = _SubsamplingConv2d
        yield
    finally:
        for conv in model.modules():
            if type(conv) in (_WinogradConv2d, _DepthwiseConv2d, _SubsamplingConv2d):
                conv.__class__ = nn.Conv2d


def _get_memory_limit() -> int:
    """Return the bytes that this process may use: its fraction of the machine or the container."""
    limits = [os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # absent, or 'max'
            limits.append(int(Path(path).read_text()))
    return min(limits) // int(os.getenv('LOCAL_WORLD_SIZE', 1))


@contextmanager
def retain_activations() -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step, which keeps freed activations in glibc's heap.

    Above 32 MB, glibc maps each block anew, and the page faults take up to a third of a step. The
    heap fragments instead, so it is used only while the peak memory is under half of the limit.
    """
    if platform.libc_ver()[0] != 'glibc':
        yield lambda: None
        return
    import resource  # which Windows lacks

    libc, memory_limit = ctypes.CDLL(None), _get_memory_limit()

    def configure_heap(retains: bool) -> None:
        for option, values in MALLOC_OPTIONS.items():
            libc.mallopt(option, values[retains])

    def update_heap() -> None:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        configure_heap(2 * peak_bytes < memory_limit)

    try:
        yield update_heap
    finally:
        configure_heap(False)
        libc.malloc_trim(0)
