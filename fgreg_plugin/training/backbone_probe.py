"""What the recipe must know of a timm backbone, found by running it once. Nothing is downloaded."""

import math
from statistics import median
from typing import Any, NamedTuple

import timm
from timm.models import VisionTransformer
from torch.utils.flop_counter import FlopCounterMode

from ..datasets import read_image
from ..errors import UsageError, get_first_line
from ..models.feature_location import locate_features
from ..models.timm_backbones import has_class_token
from ..models.trace import BATCH_SIZE

MAX_ENLARGEMENT = 2
CNN_STRIDE, MIN_SIZE = 32, 64
MIN_PATCHES = 6  # along a side


class BackboneInfo(NamedTuple):
    config: dict[str, Any]
    size: int
    widths: tuple[int, ...]
    flops: int  # of one image's forward pass
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_vit: bool
    has_torchvision_weights: bool

    @property
    def is_encoder(self) -> bool:
        return self.config['type'] == 'TimmEncoder'


def _choose_input_size(model: Any, paths: list[str], max_size: int) -> int:
    weights = model.pretrained_cfg
    step, min_size = CNN_STRIDE, max(MIN_SIZE, *weights.get('min_input_size', (0,)))
    if weights.get('fixed_input_size'):
        native_size = weights['input_size'][-1]
        if native_size <= max_size or not isinstance(model, VisionTransformer):
            return native_size
        step = model.patch_embed.patch_size[-1]
        min_size = MIN_PATCHES * step
    # Enlarging small images further would cost time and add no detail.
    side = median(min(read_image(path).shape[:2]) for path in paths[:: math.ceil(len(paths) / 15)])
    return max(step * min(math.ceil(MAX_ENLARGEMENT * side / step), max_size // step), min_size)


def probe_backbone(
    name: str,
    paths: list[str],
    *,
    with_mid: bool,
    size: int | None,
    max_size: int,
    with_mid_token: bool = False,
) -> BackboneInfo:
    """Run a timm backbone once. Without a `size`, choose one for the images at `paths`.

    `with_mid_token` applies only to a ViT that has a class token.
    """
    try:
        model = timm.create_model(name, num_classes=0)
        weights: Any = model.pretrained_cfg
        size = size or _choose_input_size(model, paths, max_size)
        has_torchvision_weights = weights.get('tag') == 'tv_in1k'
        config: dict[str, Any] = (
            dict(type='TimmEncoder', with_mid=False)
            if hasattr(model, 'forward_intermediates') and not has_torchvision_weights
            else dict(type='TimmFeatures', out_indices=(-1,))
        )
        config['model_name'] = name
        if with_mid_token and has_class_token(model):
            config['with_mid_token'] = True
        config['pretrained'] = any(weights.get(source) for source in ('hf_hub_id', 'url', 'file'))
        if weights.get('fixed_input_size') and size != weights['input_size'][-1]:
            config['img_size'] = size
        head: dict[str, Any] = dict(type='SPSMidLevelHead' if with_mid else 'ACADClsHead')
        with FlopCounterMode(display=False) as counter:
            locate_features(dict(backbone=config, head=head), [(3, size, size)])
    except Exception as error:  # timm's families raise many types
        at_size = f' at `size` {size}' if size else ''
        reason = get_first_line(error)
        raise UsageError(f'timm cannot run the backbone {name}{at_size}: {reason}') from error
    return BackboneInfo(
        config,
        size,
        head['in_channels'] if with_mid else (head['in_channels'],),
        counter.get_total_flops() // BATCH_SIZE,
        weights['mean'],
        weights['std'],
        isinstance(model, VisionTransformer),
        has_torchvision_weights,
    )
