"""Checks that a head's config builds, accepts the features, and uses the whole backbone."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmpretrain import models as upstream
from mmpretrain.registry import MODELS
from torch import Tensor

from ..errors import ConfigError, get_first_line, suggest_name
from ..nn import ACADClassifier, SPSClassifier
from .trace import Trace
from .trial import (
    TrialError,
    get_last_output,
    get_option_names,
    get_registered_class,
    remove_weight_sources,
    trace_features,
)

MIN_USED_FRACTION = 0.99


def check_is_single_label(model_config: Any) -> None:
    """Raise unless the model is an `ImageClassifier` that predicts one label per image."""
    if not issubclass(get_registered_class(model_config), upstream.ImageClassifier):
        actual = model_config.get('type') if isinstance(model_config, dict) else model_config
        raise ConfigError(f'A head needs a config whose model is an ImageClassifier, got {actual}.')
    head = model_config.get('head')
    is_multiple = issubclass(
        get_registered_class(head), upstream.MultiLabelClsHead | upstream.MultiTaskHead
    )
    if is_multiple and not head.get('loss', {}).get('use_soft'):  # which is a softmax, for Mixup
        raise ConfigError(f'ACAD and SPS predict one label per image, unlike {head["type"]}.')


def build_trial_head(head: dict) -> Any:
    """Build the head with two classes and no weights, or raise `ConfigError`."""
    known = get_option_names(get_registered_class(head), ACADClassifier, SPSClassifier) | {
        'type',
        '_scope_',
    }
    try:
        return MODELS.build(remove_weight_sources(head) | {'num_classes': 2}).eval()
    except TypeError as error:
        if name := next((key for key in head if key not in known), None):
            hint = suggest_name(name, known)
            raise ConfigError(f'model.head has the unknown option {name}.{hint}') from error
        raise ConfigError(f'model.head cannot be built: {get_first_line(error)}') from error


def trace_as_written(model_config: dict, input_shapes: Sequence[Sequence[int]]) -> Trace | None:
    """Return the trace of the config as it is, or None if the head rejects those features."""
    try:
        head = build_trial_head(model_config['head'])
        trace = trace_features(model_config, input_shapes)
        head.select_features(trace.output)
    except ConfigError:
        return None
    return trace


def check_backbone_is_whole(model_config: dict, trace: Trace, features: list[Tensor]) -> str:
    """Raise if a setting cuts off part of the backbone. Return a note on other unused parts."""
    backbone, last_layer = model_config['backbone'], model_config.get('last_layer') or {}
    used_count, total_count = trace.count_used_parameters(features)
    key = 'out_scales' if 'out_scales' in backbone else 'out_indices'  # MViT's name for it
    option = inspect.signature(get_registered_class(backbone)).parameters.get(key)
    indices, setting = backbone.get(key), ''
    if last_layer.get('is_logits'):
        return ''
    if last_layer.get('path', 'backbone') not in ('backbone', 'neck'):
        setting, advice = f'model.last_layer={last_layer}', 'Remove it'
    elif indices not in (None, option and option.default) and _get_last_index(indices) != -1:
        # Some backbones do not build the stages after their last index, so count in another one.
        whole = {'backbone': {name: backbone[name] for name in backbone if name != key}}
        with suppress(TrialError):
            whole_trace = trace_features(whole, [trace.input_shape])
            total_count, _ = whole_trace.count_used_parameters(get_last_output(whole_trace))
            last_index = _get_last_index(getattr(whole_trace.model.backbone, key, -1))
            setting = f'model.backbone.{key}={indices}'
            advice = f'Set it to ({last_index},) or remove it'
    if used_count >= MIN_USED_FRACTION * total_count:
        return ''
    unused = f"{1 - used_count / total_count:.0%} of the backbone's parameters"
    if not setting:  # such as an auxiliary classifier, which no setting brings into use
        return f' These features do not depend on {unused}.'
    raise ConfigError(
        f'{setting} cuts off {unused}. {advice}: FGRegRunner and add_head then find the layers '
        'for the head. To train the shorter backbone, set allow_partial_backbone = True.'
    )


def _get_last_index(indices: Any) -> int:
    return indices if isinstance(indices, int) else list(indices)[-1]
