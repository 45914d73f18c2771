"""Inspects a config's parts, and runs its backbone once without weights or side effects."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS
from torch import Tensor

from ..errors import ConfigError, UsageError, get_first_line
from ..optimization.isolation import isolate_global_state
from .layer_features import LayerFeatureClassifier, flatten_tensors
from .trace import Trace

LAYER_OPTIONS = ('mid_layer', 'last_layer')
DEFAULT_SIZES = (32, 28, 64, 224)  # tried in turn if the config gives no size that works


def get_registered_class(part: Any) -> type:
    """Return the registered class of a config's part, or `object` if there is none."""
    name = part.get('type') if isinstance(part, dict) else None
    cls = MODELS.get(name) if isinstance(name, str) else name
    return cls if isinstance(cls, type) else object


def get_option_names(*classes: type) -> set[str]:
    """Return the constructor parameters of `classes` and of their base classes."""
    constructors = {vars(base).get('__init__') for cls in classes for base in cls.__mro__[:-1]}
    return {name for init in constructors if init for name in inspect.signature(init).parameters}


def list_input_shapes(config: Config) -> list[tuple[int, ...]]:
    """Return the likely shapes (C, H, W) of an image, the most likely first."""
    backbone, sizes = config.model.backbone, []
    for stage in ('test', 'val', 'train'):
        dataset = config.get(f'{stage}_dataloader') or {}
        while inner := dataset.get('dataset') or (dataset.get('datasets') or [None])[0]:
            dataset = inner
        steps = [step for step in dataset.get('pipeline', ()) if isinstance(step, dict)]
        for step in reversed(steps):
            scale = step.get('scale')  # MMCV gives (width, height)
            scale = scale[::-1] if isinstance(scale, Sequence) else scale
            sizes.append(step.get('crop_size') or step.get('size') or scale)
    sizes = [next(filter(None, sizes), None), backbone.get('img_size'), backbone.get('image_size')]
    preprocessor = config.model.get('data_preprocessor') or config.get('data_preprocessor') or {}
    channels = [backbone.get('in_channels'), len(preprocessor.get('mean') or ()), 3, 1]
    shapes = [
        (count, *((size, size) if isinstance(size, int) else size))
        for size in filter(None, [*sizes, *DEFAULT_SIZES])
        for count in channels
        if count and isinstance(count, int)
    ]
    return list(dict.fromkeys(shapes))


def remove_weight_sources(part: Any) -> Any:
    """Return a copy of a config's part that loads and downloads no weights."""
    if isinstance(part, list | tuple):
        return type(part)(map(remove_weight_sources, part))
    if not isinstance(part, dict):
        return part
    kept = part.keys() - {'init_cfg', 'checkpoint_path'}
    options = {key: remove_weight_sources(part[key]) for key in kept}
    return options | {'pretrained': False} if part.get('pretrained') else options


@contextmanager
def isolate_trial(config: Config) -> Iterator[None]:
    """Keep a trial pass from changing the caller's random state, scope and output."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            DefaultScope.overwrite_default_scope(config.get('default_scope') or 'mmpretrain'),
            isolate_global_state(0, torch.device('cpu')),
            warnings.catch_warnings(action='ignore'),
        ):
            yield
    finally:
        logging.disable(level)


class TrialError(ConfigError):
    """The backbone cannot be built, or runs on none of the input shapes."""


def trace_features(model_config: dict, input_shapes: Sequence[Sequence[int]]) -> Trace:
    """Build the model without its head and weights, and trace it on the first shape that works."""
    parts = {key: model_config.get(key) for key in ('backbone', 'neck', *LAYER_OPTIONS)}
    try:
        model = LayerFeatureClassifier(**remove_weight_sources(parts))
    except UsageError:
        raise
    except Exception as error:  # a backbone is arbitrary code
        raise TrialError(f'model.backbone cannot be built: {get_first_line(error)}') from error
    errors = []
    for shape in input_shapes:
        try:
            return Trace(model, model.extract_feat, shape)
        except Exception as error:
            errors.append(error)
    reason = get_first_line(errors[0])
    message = f'model.backbone fails on images of shape {tuple(input_shapes[0])}: {reason}'
    raise TrialError(message) from errors[0]


def get_last_output(trace: Trace) -> list[Tensor]:
    """Return the tensors of the last stage: one, or several such as DeiT's two tokens."""
    output = trace.output
    tensors = flatten_tensors(output[-1] if isinstance(output, tuple | list) else output)
    if not tensors:
        raise ConfigError(f'model.backbone must return tensors, got {type(output).__name__}.')
    is_concatenated = not isinstance(output, dict) and all(item.ndim == 2 for item in tensors)
    return tensors if is_concatenated else tensors[-1:]


def find_logits_layer(trace: Trace, model_config: dict) -> Any:
    """Return the call of the backbone's own classifier, if the last output is its logits."""
    class_counts = [getattr(module, 'num_classes', None) for module in trace.model.modules()]
    class_counts += [model_config['head'].get('num_classes'), 1000]
    return trace.find_logits_layer(get_last_output(trace)[-1], class_counts)
