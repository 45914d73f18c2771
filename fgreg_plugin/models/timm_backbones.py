"""timm's models as MMPretrain backbones."""

import os
from collections.abc import Sequence
from typing import Any

import timm
import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from timm.layers import Format, nhwc_to
from timm.models import VisionTransformer, _hub, group_parameters, parse_model_name
from torch import Tensor, nn

from ..errors import CheckpointError, ConfigError, get_first_line
from ..nn.base import standardize_channels
from ..optimization.isolation import isolate_global_state
from . import weights as weight_files


def resolve_timm_config(backbone_config: dict) -> dict:
    """Replace a 'local-dir:' or 'hf-hub:' `model_name` by its architecture and arguments.

    The result builds the same network without that source, but does not locate its weights.
    """
    if ':' not in str(backbone_config.get('model_name')):
        return dict(backbone_config)
    source, location = parse_model_name(backbone_config['model_name'])
    read = (
        _hub.load_model_config_from_hf if source == 'hf-hub' else _hub.load_model_config_from_path
    )
    pretrained_cfg, architecture, arguments = read(location)
    channels, *size = pretrained_cfg.get('input_size') or (3,)
    defaults = {'in_chans': channels} if channels != 3 else {}
    if size and pretrained_cfg.get('fixed_input_size'):
        defaults['img_size'] = tuple(size)
    arguments = defaults | arguments
    arguments.pop('num_classes', None)
    if 'Encoder' not in str(backbone_config['type']):  # the others always pass their `in_channels`
        arguments.pop('in_chans', None)
    return {**arguments, **backbone_config, 'model_name': architecture}


def has_class_token(timm_model: nn.Module) -> bool:
    """Return whether a model is timm's plain ViT, and classifies from its class token."""
    return type(timm_model) is VisionTransformer and timm_model.global_pool == 'token'


class TimmModule(BaseModule):
    """Holds `timm.create_model(model_name, **kwargs)`.

    Pretrained weights are loaded in `init_weights`, as for MMPretrain's own backbones. So
    testing a checkpoint downloads nothing, and a classifier-level `init_cfg` cannot erase them.
    """

    def __init__(self, model_name: str, pretrained: bool | str, **kwargs: Any) -> None:
        super().__init__()
        self.model_name, self.pretrained, self.timm_arguments = model_name, pretrained, kwargs
        self._needs_weights = pretrained
        self.timm_model = timm.create_model(model_name, pretrained=False, **kwargs)

    def skip_pretrained_weights(self) -> None:
        """Do not load the pretrained weights, since a checkpoint replaces them."""
        self._needs_weights = False

    def init_weights(self) -> None:
        needs_weights = self._needs_weights and not self.is_init
        super().init_weights()  # first, since it calls the `init_weights` of some timm models
        if needs_weights:
            self.load_pretrained()

    def load_file(self, source: str | os.PathLike) -> None:
        """Load a file with timm's or MMPretrain's keys, or raise."""
        weights = weight_files.read_backbone_weights(source)
        try:
            weight_files.load_matching_weights(self.timm_model, weights, source)
        except CheckpointError as error:
            weight_files.check_same_depth(self.timm_model, weights, source)
            # timm's loader converts other key names, input channels and position embeddings.
            models = []
            for pretrained in (False, True):
                overlay = dict(state_dict=dict(weights), custom_load=False)
                arguments = self.timm_arguments | {'pretrained_cfg_overlay': overlay}
                try:
                    with isolate_global_state(0, torch.device('cpu')):
                        models.append(timm.create_model(self.model_name, pretrained, **arguments))
                except Exception:  # each family's conversion fails in its own way
                    raise error from None
            # It skips missing keys silently, which leaves the random values of the same seed.
            initial, loaded = (model.state_dict() for model in models)
            is_random = {key: value.ndim > 1 and value.any() for key, value in initial.items()}
            missing = [k for k in loaded if is_random[k] and torch.equal(loaded[k], initial[k])]
            weight_files.check_weights_loaded(self.timm_model, missing, source)
            self.timm_model.load_state_dict(loaded)

    def load_pretrained(self) -> None:
        file = (self.timm_arguments.get('pretrained_cfg_overlay') or {}).get('file')
        if file := self.pretrained if isinstance(self.pretrained, str | os.PathLike) else file:
            self.load_file(file)
            return
        try:
            source = timm.create_model(self.model_name, pretrained=True, **self.timm_arguments)
        except Exception as error:  # the hub's client, urllib and timm share no exception type
            reason = get_first_line(error).rstrip('.')
            raise ConfigError(
                f'Cannot get the pretrained weights of {self.model_name}: {reason}. To train '
                'without them, set pretrained=False (in a config, model.backbone.pretrained).'
            ) from error
        self.timm_model.load_state_dict(source.state_dict())


def load_backbone_weights(backbone: nn.Module, source: str | os.PathLike) -> None:
    """Load a file with timm's or MMPretrain's keys into any backbone, or raise."""
    if isinstance(backbone, TimmModule):
        backbone.load_file(source)
    else:
        weights = weight_files.read_backbone_weights(source)
        weight_files.load_matching_weights(backbone, weights, source)


@MODELS.register_module()
class TimmFeatures(TimmModule):
    """Stages of any timm model, CNN or transformer, always as maps of shape (B, C, H, W).

    Args:
        model_name: A timm name, such as 'resnet18.tv_in1k'.
        pretrained: Whether training starts from timm's weights; or a file with timm's or
            MMPretrain's keys.
        out_indices: The stages to return; SPS needs (-2, -1).
        in_channels: Channels of the image.
        **kwargs: Further arguments of `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool | str = False,
        out_indices: Sequence[int] = (-1,),
        in_channels: int = 3,
        **kwargs: Any,
    ) -> None:
        stages = dict(features_only=True, out_indices=tuple(out_indices))
        super().__init__(model_name, pretrained, in_chans=in_channels, **stages, **kwargs)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.timm_model(images)
        if getattr(self.timm_model, 'output_fmt', None) == Format.NHWC:
            maps = [nhwc_to(stage, Format.NCHW) for stage in maps]
        return tuple(maps)


@MODELS.register_module()
class TimmEncoder(TimmModule):
    """A timm model up to its classifier, which returns a standardized vector (B, C).

    Unlike `TimmFeatures`, it keeps what follows the last stage: a ViT's class token and norm, or
    EfficientNet's widening convolution.

    Args:
        model_name: A timm name, such as 'vit_small_patch14_dinov2.lvd142m'.
        pretrained: Whether training starts from timm's weights; or a file with timm's or
            MMPretrain's keys.
        with_mid: Whether the penultimate stage's map (B, C, H, W) comes first, for SPS.
        with_mid_token: For a ViT: append the penultimate block's class token to the vector.
        frozen_share: The fraction of layers, from the input on, whose pretrained weights are
            frozen. Gradients still reach the image, and batch norm's statistics still adapt.
        **kwargs: Further arguments of `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool | str = False,
        *,
        with_mid: bool = False,
        with_mid_token: bool = False,
        frozen_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not 0 <= frozen_share <= 1:
            raise ConfigError(f'frozen_share must be in [0, 1], got {frozen_share}.')
        super().__init__(model_name, pretrained, num_classes=0, **kwargs)
        self.with_mid, self.with_mid_token = with_mid, with_mid_token
        if with_mid_token and not has_class_token(self.timm_model):
            raise ConfigError(f'with_mid_token needs a ViT with a class token, got {model_name}.')
        # This key keeps the weights from loading into `TimmFeatures`, a different function.
        self.register_buffer('standardises', torch.ones(()))
        layers = self.group_layers() if pretrained else []
        for layer in layers[: round(frozen_share * len(layers))]:
            for weight in layer:
                weight.requires_grad = False

    def group_layers(self) -> list[list[nn.Parameter]]:
        """Return the weights of the stem and of each block, as timm groups them."""
        model = self.timm_model
        return list(group_parameters(model, model.group_matcher(), return_values=True).values())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model = self.timm_model
        tokens = []
        if self.with_mid_token:
            last, ((mid_map, prefix),) = model.forward_intermediates(
                images, indices=[-2], return_prefix_tokens=True
            )
            maps, tokens = [mid_map] if self.with_mid else [], [prefix[:, 0]]
        elif self.with_mid:
            last, maps = model.forward_intermediates(images, indices=[-2], stop_early=False)
        else:
            last, maps = model.forward_features(images), []
        # Standardized, so that one learning rate suits a head on any backbone.
        vectors = map(standardize_channels, (model.forward_head(last, pre_logits=True), *tokens))
        return (*map(standardize_channels, maps), torch.cat([*vectors], 1))
