"""In-place rewrites of a frozen model's convolutions, which change its outputs only by rounding.

3x3 convolutions use Winograd's F(4x4, 3x3), Y = A^T [(G g G^T) * (B^T d B)] A (Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks", 2016), with a quarter of the multiplications.
oneDNN's direct convolution runs at the processor's peak rate, so only less arithmetic is faster.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

IMAGE_CHANNELS = 3  # oneDNN pads a gradient's channels to a whole vector of 8 or 16
B_T = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
G_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
A_T = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save
MIN_TILES = 24  # with fewer, so does reading the four times larger kernel
TILES_PER_PASS = 196  # few enough to stay in the CPU cache


def _create_tile_transform(rows: tuple) -> Tensor:
    """Return the matrix that maps a flattened tile d to the flattened M d M^T."""
    matrix = torch.tensor(rows, dtype=torch.float32, device='cpu')
    return torch.kron(matrix, matrix)


INPUT_MATRIX, KERNEL_MATRIX, OUTPUT_MATRIX = map(_create_tile_transform, (B_T, G_TIMES_24, A_T))


def is_winograd_faster(feature_maps: Tensor, out_channels: int) -> bool:
    count, channels, height, width = feature_maps.shape
    tile_count = -(-height // 4) * -(-width // 4)
    effective_channels = min(channels, out_channels) * height * width / (16 * tile_count)
    # Wider vector units speed up the direct convolution, but not this one's memory traffic.
    is_avx2 = torch.backends.cpu.get_cpu_capability() == 'AVX2'
    return is_avx2 and count * tile_count >= MIN_TILES and effective_channels >= MIN_CHANNELS


def transform_kernel(weight: Tensor) -> Tensor:
    """Return G g G^T, with shape (36, in channels, out channels)."""
    return torch.tensordot(KERNEL_MATRIX / 24**2, weight.permute(2, 3, 1, 0).flatten(0, 1), 1)


def convolve_winograd(inputs: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve with stride 1 and padding 1. The result is in channels-last format."""
    count, channels, height, width = inputs.shape
    rows, columns = -(-height // 4), -(-width // 4)
    padding = (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height)
    shape = (count, kernel.shape[2], 4 * rows, 4 * columns)
    result = torch.empty(
        shape, dtype=inputs.dtype, device=inputs.device, memory_format=torch.channels_last
    )
    output_tiles = result.permute(0, 2, 3, 1).view(count, rows, 4, columns, 4, -1)
    chunk_size = max(TILES_PER_PASS // (rows * columns), 1)
    chunks = inputs.permute(0, 2, 3, 1).split(chunk_size)
    for chunk, out in zip(chunks, output_tiles.split(chunk_size)):
        tiles = F.pad(chunk, padding).unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        tiles = (INPUT_MATRIX @ tiles.reshape(36, -1)).view(36, -1, channels)
        tiles = OUTPUT_MATRIX @ torch.bmm(tiles, kernel).flatten(1)
        tiles = tiles.view(4, 4, len(chunk), rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        torch.add(tiles, 0 if bias is None else bias, out=out)
    if (height, width) == shape[2:]:
        return result
    return result[:, :, :height, :width].clone(memory_format=torch.channels_last)


class _AffineFunction(torch.autograd.Function):
    """Applies an affine `function`, and backpropagates through its linear part's `transpose`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, function: Callable, transpose: Callable) -> Tensor:
        ctx.transpose = transpose
        return function(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.transpose(gradient), None, None


class _FrozenConv(nn.Conv2d):
    """Selects a faster algorithm than oneDNN's, where the input's shape allows one."""

    get_kernel: Callable[[], Tensor]
    get_transposed_kernel: Callable[[], Tensor]

    def forward(self, inputs: Tensor) -> Tensor:
        convolve_directly, size = super().forward, inputs.shape[2:]
        if inputs.ndim != 4 or not inputs.is_cpu or torch.is_autocast_enabled('cpu'):
            return convolve_directly(inputs)
        if size == self.kernel_size and self.padding == (0, 0):
            rows, weight = (x.permute(0, 2, 3, 1).flatten(1) for x in (inputs, self.weight))
            return F.linear(rows, weight, self.bias)[:, :, None, None]
        if self.in_channels <= IMAGE_CHANNELS:
            transpose = partial(self._fold_gradient, size=size)
            return _AffineFunction.apply(inputs, convolve_directly, transpose)
        is_3x3 = self.kernel_size == (3, 3) and self.stride == self.padding == (1, 1)
        if is_3x3 and is_winograd_faster(inputs, self.out_channels):
            return _AffineFunction.apply(
                inputs,
                partial(convolve_winograd, kernel=self.get_kernel(), bias=self.bias),
                lambda gradient: convolve_winograd(gradient, self.get_transposed_kernel()),
            )
        return convolve_directly(inputs)

    def _fold_gradient(self, gradient: Tensor, size: torch.Size) -> Tensor:
        patches = self.weight.flatten(1).T @ gradient.flatten(2)
        return F.fold(patches, size, self.kernel_size, padding=self.padding, stride=self.stride)  # type: ignore[arg-type]


def _freeze_convolution(conv: Any) -> None:
    weight = conv.weight.detach()
    # Changing the class keeps the layer's name, hooks and attributes, which a model may read.
    conv.__class__ = _FrozenConv
    # Computed on first use, since they are large, and shared by copies of the model.
    conv.get_kernel = cache(lambda: transform_kernel(weight))
    conv.get_transposed_kernel = cache(lambda: transform_kernel(weight.flip(2, 3).transpose(0, 1)))


def optimize_convolutions(model: nn.Module) -> nn.Module:
    """Speed up CPU convolutions. The weights must not change afterwards, and get no gradient."""
    for conv in model.modules():
        if (
            type(conv) is nn.Conv2d
            and isinstance(conv.weight, nn.Parameter)  # not computed by a hook, as in weight norm
            and not isinstance(conv.padding, str)
            and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), 'zeros')
        ):
            _freeze_convolution(conv)
    return model


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """Fold each batch norm into the convolution declared before it. Verify the outputs after."""
    for parent in list(model.modules()):
        conv: Any = None
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Conv2d):
                conv = child
            elif isinstance(child, nn.BatchNorm2d | nn.SyncBatchNorm) and conv is not None:
                bn: Any = child
                arguments = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *arguments)
                # timm's norm layers include the activation.
                setattr(parent, name, dict(child.named_children()).get('act', nn.Identity()))
                conv = None
    return model
