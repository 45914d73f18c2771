"""Accepts only the parts of a checkpoint's config that cannot run, download or write anything.

MMEngine imports any dotted `type`, and some MM classes unpickle, download or `eval`
their arguments. So a type must be registered already, an MM type must be listed here, and other
text must be a plain word, which can be neither a path, a URL nor an expression.
"""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

import timm
from mmengine.registry import Registry
from mmpretrain.models.heads import ClsHead
from mmpretrain.registry import DATASETS, METRICS, MODELS, TRANSFORMS

from ..errors import CheckpointError
from .saved_config import map_strings

MM_LIBRARIES = ('mmpretrain', 'mmcv', 'mmengine')
ALLOWED_MODEL_MODULES = (
    'mmcv.cnn.bricks.',
    'mmengine.utils.dl_utils.parrots_wrapper',  # SyncBN
    'mmpretrain.models.backbones.',
    'mmpretrain.models.classifiers.image',
    'mmpretrain.models.classifiers.timm',
    'mmpretrain.models.losses.',
    'mmpretrain.models.necks.',
    'mmpretrain.models.utils.data_preprocessor',
    'mmpretrain.models.utils.norm',
    'mmpretrain.models.utils.res_layer_extra_norm',
)
ALLOWED_TRANSFORMS = (
    *('CenterCrop', 'EfficientNetCenterCrop', 'LoadImageFromFile', 'NumpyToPIL', 'PILToNumpy'),
    *('PackInputs', 'Pad', 'Resize', 'ResizeEdge', 'torchvision/CenterCrop', 'torchvision/Resize'),
)
ALLOWED_DATASETS = (
    *('CIFAR10', 'CIFAR100', 'CUB', 'Caltech101', 'CustomDataset', 'DTD', 'FGVCAircraft'),
    *('Flowers102', 'Food101', 'ImageNet', 'MNIST', 'OxfordIIITPet', 'Places205', 'SUN397'),
    *('StanfordCars', 'ConcatDataset', 'KFoldDataset', 'RepeatDataset'),
)
ALLOWED_METRICS = ('Accuracy', 'AveragePrecision', 'ConfusionMatrix', 'SingleLabelMetric')
PLAIN_WORD = re.compile(r'([\w +-]|[./](?=\d))*')  # also '0.5x' and '8/255'
STORAGE_KEYS = ('backend_args', 'file_client_args')
WRITING_SPLITS = ('train', 'trainval')
# What only training reads: the source of the first weights, mixing, and ArcFace's margins.
TRAINING_KEYS = (
    *('cache_dir', 'checkpoint_path', 'init_cfg', 'pretrained', 'pretrained_cfg'),
    *('pretrained_cfg_overlay', 'batch_augments', 'train_cfg', 'margins'),
)


def _make_untrusted_error(description: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's own config has {description}, which is not accepted from a checkpoint. "
        'If you trust it, give its config file as `config`.'
    )


def remove_keys(config: Any, keys: Collection[str]) -> Any:
    """Return a copy that lacks `keys` at every depth."""
    if isinstance(config, dict):
        return {key: remove_keys(value, keys) for key, value in config.items() if key not in keys}
    if isinstance(config, list | tuple):
        return type(config)(remove_keys(item, keys) for item in config)
    return config


def _is_safe_model(component: Any) -> bool:
    if ClsHead in getattr(component, '__mro__', ()):
        return component.predict is ClsHead.predict  # otherwise `forward` may not give the logits
    return component.__module__.startswith(ALLOWED_MODEL_MODULES)


def _resolve_type(name: Any, registry: Registry, allowed_types: Collection[str] = ()) -> str:
    """Return the name under which `registry` already holds a type that is safe to build."""
    short_name = str(name)
    if short_name.partition('.')[0] in (
        *MM_LIBRARIES,
        'fgreg_plugin',
    ):  # a scope, or a pure-Python config
        short_name = short_name.rpartition('.')[2]
    registry.import_from_location()
    component = registry.module_dict.get(short_name) or registry.parent.module_dict.get(short_name)
    if component is not None:
        # MMPretrain registers torchvision's transforms as partial functions.
        is_library_type = component.__module__.partition('.')[0] in (*MM_LIBRARIES, 'functools')
        if (
            not is_library_type
            or short_name in allowed_types
            or (registry is MODELS and _is_safe_model(component))
        ):
            return short_name
    raise _make_untrusted_error(f'the type {name!r}')


def _sanitize(config: Any, check: Callable[[str, Any], Any]) -> Any:
    """Return a copy with `check(key, value)` in place of each type and string, at any depth."""
    config = remove_keys(config, ('_scope_',))  # MMEngine imports a scope
    _check_keys(config)
    return map_strings(config, check)


def _check_keys(config: Any) -> None:
    """MMEngine writes keys to a config file unescaped."""
    for key in config if isinstance(config, dict) else ():
        if not re.fullmatch(r'\w+', str(key)):
            raise _make_untrusted_error(f'the key {key!r}')
    if isinstance(config, dict | list | tuple):
        for value in config.values() if isinstance(config, dict) else config:
            _check_keys(value)


def _check_plain_word(key: str, text: str) -> str:
    if not PLAIN_WORD.fullmatch(text):
        raise _make_untrusted_error(f'{key}={text!r}')
    return text


def _sanitize_registered(config: Any, registry: Registry, allowed_types: Collection[str]) -> Any:
    def check(key: str, value: Any) -> str:
        if key == 'type':
            return _resolve_type(value, registry, allowed_types)
        return _check_plain_word(key, value)

    return _sanitize(config, check)


def sanitize_model_config(model: dict) -> dict:
    looks_up_norm_layer = 'TIMMBackbone' in str(model)

    def check(key: str, value: Any) -> str:
        if key == 'type' or (key == 'norm_layer' and looks_up_norm_layer):
            return _resolve_type(value, MODELS)
        if key != 'model_name':
            return _check_plain_word(key, value)
        name = value.removeprefix('hf-hub:timm/')  # which timm also knows without the hub
        if not (re.fullmatch(r'[\w.-]+', name) and timm.is_model(name)):
            raise _make_untrusted_error(f'{key}={value!r}')
        return name

    model = remove_keys(model, TRAINING_KEYS)
    # These options build no registered type, and their text only names modules and regularizers.
    is_ours = model.get('type') in ('LayerFeatureClassifier', 'RegularisedClassifier')
    keys = model.keys() & {'mid_layer', 'last_layer', 'regularisers'} if is_ours else ()
    path_options = _sanitize({key: model.pop(key) for key in keys}, lambda _, value: value)
    return _sanitize(model, check) | path_options


def sanitize_pipeline_config(pipeline: list) -> list:
    return _sanitize_registered(remove_keys(pipeline, STORAGE_KEYS), TRANSFORMS, ALLOWED_TRANSFORMS)


def sanitize_metric_configs(metrics: list) -> list:
    return _sanitize_registered(
        remove_keys(metrics, ('collect_dir', 'resume_dir')), METRICS, ALLOWED_METRICS
    )


def sanitize_dataset_config(dataset: dict) -> dict:
    """A dataset may name local files to read, but neither downloads nor writes."""

    def check_local(key: str, value: Any) -> Any:
        if key == 'type' or '://' in value:
            raise _make_untrusted_error(f'{key}={value!r}')
        return value

    options = remove_keys(dataset, (*STORAGE_KEYS, 'download', 'saved_split'))
    sanitized: dict = {'type': _resolve_type(options.pop('type', None), DATASETS, ALLOWED_DATASETS)}
    if 'pipeline' in options:
        sanitized['pipeline'] = sanitize_pipeline_config(options.pop('pipeline'))
    if 'dataset' in options:
        sanitized['dataset'] = sanitize_dataset_config(options.pop('dataset'))
    if 'datasets' in options:
        sanitized['datasets'] = [
            sanitize_dataset_config(inner) for inner in options.pop('datasets')
        ]
    if sanitized['type'] == 'LabelledImages' and options.get('split', 'train') in WRITING_SPLITS:
        raise _make_untrusted_error('a test on the training split, which writes its split_file')
    base_classes = getattr(DATASETS.get(sanitized['type']), '__mro__', ())
    if any('download' in inspect.signature(base.__init__).parameters for base in base_classes):
        sanitized['download'] = False
    return _sanitize(options, check_local) | sanitized
