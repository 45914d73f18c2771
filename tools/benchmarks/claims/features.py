"""Computes a frozen ResNet-18's last two stages for a directory of photographs, once."""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

BACKBONE = 'resnet18.tv_in1k'


@torch.no_grad()
def extract_features(directory: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mid maps, the pooled last stage and the labels of class directories."""
    backbone = timm.create_model(BACKBONE, pretrained=True, features_only=True, out_indices=(3, 4))
    backbone.eval().to(memory_format=torch.channels_last)
    transform = v2.Compose(
        [
            v2.Resize((256, 256)),
            v2.CenterCrop(224),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(backbone.pretrained_cfg['mean'], backbone.pretrained_cfg['std']),
        ]
    )
    batches = []
    for images, labels in DataLoader(ImageFolder(directory, transform), batch_size=8):
        mid_maps, last_maps = backbone(images.contiguous(memory_format=torch.channels_last))
        # 7x7 positions cost the mid branch a quarter of the arithmetic of 14x14.
        batches.append((F.avg_pool2d(mid_maps, 2), last_maps.mean((2, 3)), labels))
    mid_maps, pooled, labels = map(torch.cat, zip(*batches))
    return mid_maps, pooled, labels
