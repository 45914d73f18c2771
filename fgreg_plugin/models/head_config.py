"""Edits configs: puts ACAD or SPS on any model, completes heads, and sets backbone weights."""

import os
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmpretrain import models as upstream

from ..errors import ConfigError, UsageError
from ..nn import ACADClassifier, SPSClassifier
from .feature_location import describe_features, locate_features
from .head_checks import (
    build_trial_head,
    check_backbone_is_whole,
    check_is_single_label,
    trace_as_written,
)
from .heads import ACADClsHead, SPSMidLevelHead
from .layer_features import LayerFeatureClassifier
from .timm_backbones import TimmModule
from .trace import Trace
from .trial import (
    LAYER_OPTIONS,
    TrialError,
    find_logits_layer,
    get_last_output,
    get_option_names,
    get_registered_class,
    isolate_trial,
    list_input_shapes,
)

HEAD_METHODS = ('acad', 'sps', 'acad+sps')
KEPT_HEAD_OPTIONS = ('num_classes', 'loss', 'topk', 'cal_acc')
WEIGHTS_HOOK = 'BackboneWeightsHook'


def _remove_inherited_options(head: dict) -> None:
    """Remove what a base config's head left behind. A misspelled option stays, as an error."""
    inherited = get_option_names(
        *(cls for cls in vars(upstream.heads).values() if isinstance(cls, type))
    )
    own = get_option_names(get_registered_class(head), ACADClassifier, SPSClassifier)
    # Beside another head's options it is VigClsHead's rate, not ACAD's switch.
    if isinstance(head.get('dropout'), float) and head.keys() & inherited - own:
        own.remove('dropout')
    for key in head.keys() & inherited - own:
        del head[key]


def _add_acad_hook(config: Config) -> None:
    head, hooks = config.model.head, list(config.get('custom_hooks') or ())
    has_acad = issubclass(get_registered_class(head), ACADClsHead) or head.get('acad') is not None
    if has_acad and 'ACADHook' not in str(hooks):
        config.custom_hooks = [*hooks, dict(type='ACADHook')]


def _add_plugin_import(config: Config) -> None:
    options = dict(config.get('custom_imports') or {})
    modules = options.get('imports') or []
    modules = [modules] if isinstance(modules, str) else modules
    config.custom_imports = options | {'imports': list(dict.fromkeys([*modules, 'fgreg_plugin']))}


def _fit_head(config: Config, input_shapes: Sequence[Sequence[int]], trace: Trace | None) -> str:
    """Complete the model unless `trace` shows that it runs as written, and check it."""
    model_config = config.model
    is_checked = config.get('train_dataloader') and not config.get('allow_partial_backbone')
    if trace is None:
        trace = locate_features(model_config, input_shapes)
        if issubclass(get_registered_class(model_config.head), SPSMidLevelHead):
            model_config.head.setdefault('normalize_mid', True)
        build_trial_head(model_config.head)
    elif is_checked and (logits_call := find_logits_layer(trace, model_config)):
        raise ConfigError(
            f'The head would read the logits of {logits_call.path}, not features. Set '
            f"model.head.in_channels=None: FGRegRunner then reads that layer's input."
        )
    features = get_last_output(trace)
    note = check_backbone_is_whole(model_config, trace, features) if is_checked else ''
    return describe_features(model_config, trace, features) + note


def complete_head(config: Config) -> str | None:
    """Complete and check a config whose head is ACAD or SPS, in place. Others stay unchanged.

    A model that runs as written keeps its settings. Otherwise a trial pass sets them as in
    `add_head`, so that naming the head is enough. ACAD gets its hook.

    Returns:
        One line that names the layers that feed the head, or None for another head.

    Raises:
        ConfigError: If the config trains a head on logits, or cuts off part of the backbone.
    """
    model_config = config.get('model')
    if isinstance(model_config, dict) and 'module' in model_config:  # test-time augmentation
        config.model = model_config['module']
        feature_summary = complete_head(config)
        config.model = dict(model_config, module=config.model)
        return feature_summary
    if not isinstance(model_config, dict) or not isinstance(model_config.get('backbone'), dict):
        return None
    reset_default_class_count(config)
    if not issubclass(
        get_registered_class(model_config.get('head')), ACADClsHead | SPSMidLevelHead
    ):
        return None
    _remove_inherited_options(model_config['head'])
    _add_acad_hook(config)
    extract_feat = getattr(get_registered_class(model_config), 'extract_feat', None)
    if extract_feat not in (
        upstream.ImageClassifier.extract_feat,
        LayerFeatureClassifier.extract_feat,
    ):
        return None  # a classifier that computes its own features
    written = deepcopy(model_config)
    with isolate_trial(config):
        input_shapes = list_input_shapes(config)
        try:
            return _fit_head(config, input_shapes, trace_as_written(model_config, input_shapes))
        except TrialError as error:
            if model_config['head'].get('in_channels') is None:
                raise
            config.model = written  # the images may have a shape that the config does not show
            return f"The head's input was not checked: {error}"


def _convert_timm_classifier(model_config: dict) -> dict:
    """Express MMPretrain's `TimmClassifier`, which has no head, as an `ImageClassifier`."""
    arguments = {key: model_config[key] for key in model_config.keys() - {'type', 'with_cp'}}

    def pop_options(*keys: str) -> dict:
        return {key: arguments.pop(key) for key in keys if key in arguments}

    head = dict(num_classes=1000) | pop_options('num_classes', 'loss')
    outer = pop_options('train_cfg', 'data_preprocessor', 'init_cfg', '_scope_')
    backbone = dict(arguments, type='TimmEncoder')
    return dict(outer, type='ImageClassifier', backbone=backbone, head=head)


def add_head(
    config: Config, method: str, *, input_shape: Sequence[int] | None = None, **head_options: Any
) -> Config:
    """Return a copy of `config` with ACAD, SPS or both in place of its head.

    One trial pass finds the backbone's last two stages. The backbone and its weights' keys, the
    loss, Mixup, the hooks and the optimizer's settings stay. Nothing is downloaded.

    Args:
        config: A config of a single-label classifier.
        method: 'acad', 'sps' or 'acad+sps'.
        input_shape: (C, H, W) of an image for the trial pass; by default from the pipeline.
        **head_options: Options of the new head, such as `num_classes` or `gain`.
    """
    if method not in HEAD_METHODS:
        raise UsageError(f'`method` must be one of {", ".join(HEAD_METHODS)}, got {method!r}.')
    config = deepcopy(config)
    if get_registered_class(config.get('model')) is upstream.TimmClassifier:
        config.model = _convert_timm_classifier(config.model)
    check_is_single_label(config.get('model'))
    old_head = config.model.get('head') or {}
    head = {key: old_head[key] for key in KEPT_HEAD_OPTIONS if key in old_head}
    # VGG's configs count the classes in the backbone, and those without a head may not at all.
    for part in (config.model.backbone, config.get('data_preprocessor') or {}):
        if (part.get('num_classes') or 0) > 0:
            head.setdefault('num_classes', part['num_classes'])
    head['type'] = 'ACADClsHead' if method == 'acad' else 'SPSMidLevelHead'
    for key in LAYER_OPTIONS:  # of an earlier call
        config.model.pop(key, None)
    config.model.head = head | ({'acad': {}} if method == 'acad+sps' else {}) | head_options
    with isolate_trial(config):
        _fit_head(config, [input_shape] if input_shape else list_input_shapes(config), None)
    _add_acad_hook(config)
    _add_plugin_import(config)
    for key in ('val_evaluator', 'test_evaluator'):
        if method == 'acad' and isinstance(metrics := config.get(key), list):  # it has no branches
            config[key] = [metric for metric in metrics if metric.get('type') != 'BranchAccuracy']
    return config


def set_backbone_weights(config: Config, source: str | os.PathLike) -> None:
    """Make `config` start from a file with timm's or MMPretrain's keys for its backbone."""
    backbone, source = config.model.backbone, os.fspath(source)
    if issubclass(get_registered_class(backbone), TimmModule):
        backbone['pretrained'] = source
        return
    if backbone.get('pretrained'):
        backbone['pretrained'] = False
    if 'Pretrained' in str(backbone.get('init_cfg')):
        del backbone['init_cfg']
    hooks = [hook for hook in config.get('custom_hooks') or () if hook['type'] != WEIGHTS_HOOK]
    config.custom_hooks = [*hooks, dict(type=WEIGHTS_HOOK, source=source)]
    _add_plugin_import(config)


def reset_default_class_count(config: Config) -> None:
    """Let the data give the class count where the head only has a shipped config's default.

    The default serves tools that build the model without data, such as MMPretrain's `get_model`.
    """
    default = config.pop('default_num_classes', None)
    head = (config.get('model') or {}).get('head')
    if default is not None and head and head.get('num_classes') == default:
        del head['num_classes']
