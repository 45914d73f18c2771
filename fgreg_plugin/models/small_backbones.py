"""Backbones for small images."""

from collections.abc import Sequence
from itertools import pairwise

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, conv1x1

from ..errors import ConfigError


def _make_unit(in_channels: int, channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, channels, kernel_size, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _make_block(in_channels: int, channels: int, stride: int) -> BasicBlock:
    shortcut = None
    if stride != 1 or in_channels != channels:
        shortcut = nn.Sequential(conv1x1(in_channels, channels, stride), nn.BatchNorm2d(channels))
    return BasicBlock(in_channels, channels, stride, shortcut)


@MODELS.register_module()
class CompactResNet(BaseModule):
    """A ResNet for small images. The defaults are the ACAD authors' five-stage ResNet-18.

    It has a 3x3 stem without pooling, and each stage after the first halves the resolution.

    Args:
        in_channels: Channels of the image.
        widths: Channels of each stage.
        depths: Basic blocks in each stage.
        out_indices: The stages to return; SPS needs (-2, -1).
    """

    def __init__(
        self,
        in_channels: int = 3,
        widths: Sequence[int] = (64, 128, 256, 512, 512),
        depths: Sequence[int] = (2, 2, 2, 1, 1),
        out_indices: Sequence[int] = (-1,),
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if len(widths) != len(depths):
            raise ConfigError(f'{widths=} and {depths=} must have the same length.')
        self.out_indices = tuple(out_indices)
        self.stem = _make_unit(in_channels, widths[0], 3, stride=1)
        self.stages = nn.ModuleList(
            nn.Sequential(
                _make_block(widths[max(index - 1, 0)], width, stride=2 if index else 1),
                *(_make_block(width, width, stride=1) for _ in range(depth - 1)),
            )
            for index, (width, depth) in enumerate(zip(widths, depths))
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_maps = [self.stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return tuple(feature_maps[1:][index] for index in self.out_indices)


@MODELS.register_module()
class SmallConvNet(BaseModule):
    """A network for small, centered images, cheap enough to train adversarially on a CPU.

    Each stage halves the resolution. A dense layer replaces pooling, to preserve positions.
    It returns the last feature map and that layer's output, so it takes no neck.

    Args:
        in_channels: Channels of the image.
        image_size: Side length of the image, in pixels.
        widths: Channels of each stage.
        features: Width of the dense layer.
    """

    def __init__(
        self,
        in_channels: int = 1,
        image_size: int = 28,
        widths: Sequence[int] = (32, 64),
        features: int = 512,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.stages = nn.Sequential()
        for in_width, width in pairwise((in_channels, *widths)):
            kernel_size = 3 if self.stages else 4  # the first covers every pixel equally
            image_size = (image_size + 2 - kernel_size) // 2 + 1
            downsample = _make_unit(in_width, width, kernel_size, stride=2)
            self.stages.append(downsample + _make_unit(width, width, 3, stride=1))
        self.dense = nn.Sequential(
            nn.Flatten(),
            nn.Linear(widths[-1] * image_size**2, features, bias=False),
            nn.BatchNorm1d(features),
            nn.ReLU(inplace=True),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        last_map = self.stages(images)
        return last_map, self.dense(last_map)
