"""Finds the backbone's layers that feed ACAD or SPS, and describes them."""

from collections.abc import Sequence
from typing import Any

from mmpretrain import models as upstream
from torch import Tensor

from ..errors import ConfigError
from .heads import SPSMidLevelHead
from .layer_features import LAYER_DEFAULTS, LayerFeatureClassifier, flatten_tensors
from .timm_backbones import TimmEncoder, TimmFeatures
from .trace import MAX_PREFIX_TOKENS, FeatureFormat, Trace
from .trial import (
    LAYER_OPTIONS,
    find_logits_layer,
    get_last_output,
    get_option_names,
    get_registered_class,
    trace_features,
)


def _describe_layer(path: str, index: Any, feature_format: FeatureFormat | None) -> dict:
    """Return an option of `LayerFeatureClassifier`, without the keys that have their default."""
    layer = dict(index=index)
    if feature_format:
        layer |= dict(layout=feature_format.layout, prefix_tokens=feature_format.prefix_tokens)
    return {'path': path} | {key: layer[key] for key in layer if layer[key] != LAYER_DEFAULTS[key]}


def _locate_last_features(model_config: dict, trace: Trace) -> int:
    """Set `last_layer` unless the output is a vector or an NCHW map. Return the channel count."""
    tensors, path = get_last_output(trace), 'neck' if trace.model.with_neck else 'backbone'
    if logits_call := find_logits_layer(trace, model_config):
        model_config['last_layer'] = dict(path=logits_call.path, is_logits=True)
        return logits_call.input_shape[1]
    shape = tensors[0].shape
    feature_format = trace.get_format(shape)
    if not feature_format and len(shape) == 3 and shape[1] <= MAX_PREFIX_TOKENS:
        feature_format = FeatureFormat('NLC', shape[2], 0, shape[1])  # only class tokens, as in PiT
    if len(shape) != 2 and not feature_format:
        raise ConfigError(
            f'The output of model.{path} has shape {tuple(shape)}, which is neither vectors, '
            'feature maps nor patch tokens. Add a neck that pools it.'
        )
    output = trace.output
    is_flat = isinstance(output[-1] if isinstance(output, tuple | list) else output, Tensor)
    if not is_flat or (feature_format and feature_format.layout != 'NCHW'):
        index = list(range(-len(tensors), 0)) if len(tensors) > 1 else -1
        model_config['last_layer'] = _describe_layer(path, index, feature_format)
    return feature_format.channels if feature_format else sum(item.shape[1] for item in tensors)


def _locate_mid_features(model_config: dict, trace: Trace, requested: dict | None) -> int:
    """Set `mid_layer`, or complete the `requested` one, and return its channel count."""
    output = trace.output
    has_stages = not trace.model.with_neck and isinstance(output, tuple | list) and len(output) > 1
    # Stages that the backbone is configured to return come first.
    if not requested and has_stages and trace.get_format(getattr(output[-2], 'shape', ())):
        requested = dict(path='backbone', index=-1 - len(flatten_tensors(output[-1])))
    if requested:
        call = trace.get_call(requested.get('path', 'backbone'))
    else:
        call = trace.find_mid_stage(get_last_output(trace))
    index, feature_format = (call and trace.get_smallest_map(call)) or (-1, None)
    if call and requested and 'index' in requested:
        index = requested['index']
        feature_format = trace.get_format(call.shapes[index])
    if not (call and feature_format):
        problem = f'model.mid_layer={requested} is' if requested else 'the trial pass found'
        raise ConfigError(
            'SPS needs a module of the backbone that returns feature maps or patch tokens, but '
            f'{problem} none. Set model.mid_layer to one, or use ACAD.'
        )
    model_config['mid_layer'] = _describe_layer(call.path, index, feature_format) | (
        requested or {}
    )
    if 'no_custom_backward' in get_option_names(get_registered_class(model_config['backbone'])):
        model_config['backbone']['no_custom_backward'] = True  # RevViT's hides its blocks' graph
    return feature_format.channels


def _request_two_stages(backbone: dict) -> None:
    """Use the options through which this package's timm backbones return a mid-level map."""
    cls = get_registered_class(backbone)
    if issubclass(cls, TimmEncoder):
        backbone['with_mid'] = True
    elif issubclass(cls, TimmFeatures) and len(indices := backbone.get('out_indices', (-1,))) == 1:
        backbone['out_indices'] = (indices[0] - 1, indices[0])


def locate_features(model_config: dict, input_shapes: Sequence[Sequence[int]]) -> Trace:
    """Set the head's `in_channels`, and the layers that are not set yet, from a trial pass."""
    needs_mid = issubclass(get_registered_class(model_config['head']), SPSMidLevelHead)
    mid_layer = model_config.pop('mid_layer', None)
    if not model_config.get('last_layer'):
        model_config.pop('last_layer', None)
    if needs_mid and not mid_layer:
        _request_two_stages(model_config['backbone'])
    # The heads pool by themselves, and unlike this neck they know the layout.
    if get_registered_class(model_config.get('neck')) is upstream.GlobalAveragePooling:
        model_config['neck'] = None
    trace = trace_features(model_config, input_shapes)
    channels: Any = _locate_last_features(model_config, trace)
    if needs_mid:
        channels = _locate_mid_features(model_config, trace, mid_layer), channels
    model_config['head'].pop('layout', None)
    model_config['head']['in_channels'] = channels
    if [model_config.get(key) for key in LAYER_OPTIONS] == [dict(path='backbone', index=-2), None]:
        del model_config['mid_layer']  # the head reads the last two outputs anyway
    cls = get_registered_class(model_config)
    if model_config.keys() & LAYER_OPTIONS and not issubclass(cls, LayerFeatureClassifier):
        if cls is not upstream.ImageClassifier:
            raise ConfigError(
                f'The head needs layers inside the backbone, so {cls.__name__} must derive from '
                'fgreg_plugin.models.LayerFeatureClassifier.'
            )
        model_config['type'] = 'LayerFeatureClassifier'
    return trace


def describe_features(model_config: dict, trace: Trace, features: list[Tensor]) -> str:
    """Return the start-up line that names the layers that feed the head."""
    head = model_config['head']
    channels = head['in_channels']
    sources = []
    last_layer, mid_layer = (model_config.get(key) or {} for key in ('last_layer', 'mid_layer'))
    if not isinstance(channels, int):
        path = mid_layer.get('path', 'backbone')
        if path == 'backbone' and len(flatten_tensors(trace.output)) > 1:
            index = -2 if trace.model.feature_layers else mid_layer.get('index', -2)
            output = flatten_tensors(trace.output)[index]
            path = trace.find_source_path([output])
        sources.append(f'{path} ({channels[0]} channels)')
        channels = channels[1]
    path = trace.find_source_path(features)
    path = f'the input of {last_layer["path"]}' if last_layer.get('is_logits') else path
    if model_config['backbone'].get('with_mid_token'):  # one of them bypasses the last block
        path = "the last two blocks' class tokens"
    sources.append(f'{path} ({channels} channels)')
    return f'{get_registered_class(head).__name__} reads {" and ".join(sources)}.'
