"""A classifier whose head reads layers inside the backbone, which itself stays unchanged."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ..errors import ConfigError

LAYOUTS = ('NCHW', 'NHWC', 'NLC', 'NCL')  # L counts tokens
LAYER_DEFAULTS = dict(path='backbone', index=-1, layout='NCHW', prefix_tokens=0, is_logits=False)


def flatten_tensors(output: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts, in order."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in flatten_tensors(item)]
    return [output] if isinstance(output, Tensor) else []


def pool_features(feature: Tensor) -> Tensor:
    return feature.mean((2, 3)) if feature.ndim == 4 else feature


def _convert_to_map(feature: Tensor, layer: dict, image_size: Sequence[int]) -> Tensor:
    """Convert a map or tokens to (B, C, H, W). A vector (B, C) is returned unchanged."""
    if feature.ndim != 3:
        return feature.permute(0, 3, 1, 2) if layer['layout'] == 'NHWC' else feature
    tokens = feature.mT if layer['layout'] == 'NLC' else feature
    tokens = tokens[:, :, layer['prefix_tokens'] :]
    token_count = int(tokens.shape[2])
    estimate = math.sqrt(token_count * int(image_size[0]) / int(image_size[1]))
    divisors = [rows for rows in range(1, token_count + 1) if token_count % rows == 0]
    return tokens.unflatten(2, (min(divisors, key=lambda rows: abs(rows - estimate)), -1))


def _get_thread_id() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


@MODELS.register_module()
class LayerFeatureClassifier(ImageClassifier):
    """MMPretrain's `ImageClassifier`, with the head's features taken from layers by path.

    `add_head` writes these options. Each is a dict with any of these keys:

    - `path`: The module, as `named_modules` names it. By default 'backbone'.
    - `index`: Which tensor of its flattened output; by default the last. A list of indices gives
      their pooled concatenation.
    - `layout`: One of `LAYOUTS`.
    - `prefix_tokens`: The number of class and register tokens before the patch tokens.
    - `is_logits`: Whether the module is the backbone's own classifier. It is then frozen, and
      its input is read instead of its output.

    Args:
        mid_layer: The source of SPS's mid-level map.
        last_layer: The source of the last features, by default the neck's or backbone's output.
            Tokens give the first prefix token if there is one.
        **kwargs: The arguments of `ImageClassifier`.
    """

    def __init__(
        self, *, mid_layer: dict | None = None, last_layer: dict | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.feature_layers: dict[str, dict[str, Any]] = {}
        self._captured: dict[int, dict[str, list[Tensor]]] = {}  # by thread, during a pass
        for name, options in (('mid_layer', mid_layer), ('last_layer', last_layer)):
            if options is None:
                continue
            layer: dict[str, Any] = LAYER_DEFAULTS | dict(options)
            if layer.keys() != LAYER_DEFAULTS.keys() or layer['layout'] not in LAYOUTS:
                raise ConfigError(
                    f'model.{name} takes {", ".join(LAYER_DEFAULTS)}, and a layout from '
                    f'{", ".join(LAYOUTS)}; got {options}.'
                )
            try:
                module = self.get_submodule(layer['path'])
            except AttributeError as error:
                raise ConfigError(
                    f'model.{name} names {layer["path"]}, which this model does not have. '
                    f'Set model.{name}=None, and FGRegRunner or add_head finds the layer.'
                ) from error
            if layer['is_logits']:
                module.requires_grad_(False)
            module.register_forward_hook(partial(self._capture_features, name))
            self.feature_layers[name] = layer

    def _capture_features(self, name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        captured = self._captured.get(thread_id := _get_thread_id(), self._captured.get(0))
        if not thread_id:  # after a graph break, only one of this hook and its caller is compiled
            captured = next(iter(self._captured.values()), None)
        if captured is not None:
            layer = self.feature_layers[name]
            tensors = flatten_tensors(inputs if layer['is_logits'] else output)
            indices = [layer['index']] if isinstance(layer['index'], int) else layer['index']
            # Copies, since the next layer may work in place.
            captured[name] = [tensors[index].clone() for index in indices]

    def _read_layer(self, name: str, captured: dict, image_size: Sequence[int]) -> Tensor:
        layer = self.feature_layers[name]
        if name not in captured:
            # The type that FrozenModel expects of a rewrite that has replaced the module.
            raise RuntimeError(f'model.{name} names {layer["path"]}, which the model never calls.')
        first = captured[name][0]
        if layer['is_logits']:
            return first.reshape(-1, first.shape[-1 if first.ndim < 3 else 1])  # LeNet squeezes
        if name == 'last_layer' and layer['prefix_tokens']:
            return first[:, 0] if layer['layout'] == 'NLC' else first[:, :, 0]
        maps = [_convert_to_map(tensor, layer, image_size) for tensor in captured[name]]
        return maps[0] if len(maps) == 1 else torch.cat([*map(pool_features, maps)], dim=1)

    def extract_feat(self, inputs: Tensor, stage: str = 'neck') -> Any:
        if not self.feature_layers or stage not in ('neck', 'pre_logits'):
            return super().extract_feat(inputs, stage)
        thread_id = _get_thread_id()
        self._captured[thread_id] = {}
        try:
            outputs = super().extract_feat(inputs)
        finally:
            captured = self._captured.pop(thread_id)
        feats = [self._read_layer(name, captured, inputs.shape[2:]) for name in self.feature_layers]
        if 'last_layer' not in self.feature_layers:
            feats.append(flatten_tensors(outputs)[-1])
        return tuple(feats) if stage == 'neck' else self.head.pre_logits(tuple(feats))
