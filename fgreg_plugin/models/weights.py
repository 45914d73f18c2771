"""Loads a backbone's weights from a file, and carries a head's weights over to other classes."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmengine.runner.checkpoint import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..datasets.common import normalize_name
from ..errors import CheckpointError, format_examples
from ..nn import ACADClassifier
from ..nn.sps import MidBranch, SPSClassifier

WRAPPER_PREFIX = re.compile(r'^((module|_orig_mod|backbone|timm_model|model)\.)+')
# A file may lack a final norm or a mask token, as those of self-supervised training do.
MAX_MISSING_FRACTION = 0.01


def read_backbone_weights(source: str | os.PathLike) -> dict[str, Tensor]:
    """Read a file of timm or MMPretrain, and return the backbone's tensors without prefixes."""
    name = os.path.expanduser(source)
    if '://' not in name and not Path(name).is_file():
        raise CheckpointError(f'The backbone weights {source} do not exist, or are not a file.')
    if name.endswith('.safetensors'):
        try:
            content: Any = load_file(name)
        except SafetensorError as error:
            raise CheckpointError(f'{source} is not a safetensors file: {error}') from error
    else:
        content = CheckpointLoader.load_checkpoint(name, 'cpu', logger='silent')
    for key in ('state_dict', 'model'):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    weights = {key: value for key, value in items if isinstance(value, Tensor)}
    is_backbone = re.compile(r'((module|_orig_mod)\.)*backbone\.').match
    keys = [*filter(is_backbone, weights)] or weights
    return {WRAPPER_PREFIX.sub('', key): weights[key] for key in keys}


def match_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename `weights` to the keys of `module`. timm's feature wrappers turn dots into '_'."""
    keys = {WRAPPER_PREFIX.sub('', key).replace('.', '_'): key for key in module.state_dict()}
    return {keys.get(key.replace('.', '_'), key): value for key, value in weights.items()}


def check_weights_loaded(module: nn.Module, missing_keys: Sequence[str], source: Any) -> None:
    """Raise unless `source` gave nearly all of the parameters of `module`, and log the rest."""
    sizes = {key: weight.numel() for key, weight in module.named_parameters()}
    missing = [key for key in missing_keys if key in sizes]
    message = f"{source} lacks {len(missing)} of the backbone's {len(sizes)} parameter tensors: "
    if sum(sizes[key] for key in missing) > MAX_MISSING_FRACTION * sum(sizes.values()):
        raise CheckpointError(f'{message}{format_examples(missing)}. Is it of another network?')
    if missing:
        print_log(f'{message}{format_examples(missing)}.', 'current', level=logging.WARNING)


def check_same_depth(module: nn.Module, weights: Mapping[str, Tensor], source: Any) -> None:
    """Raise if `weights` has more blocks than `module`, as ResNet-34's has for ResNet-18."""

    def get_pattern(key: str) -> str:
        return re.sub(r'(?<=[._])\d+(?=\.)', '#', WRAPPER_PREFIX.sub('', key)).replace('.', '_')

    keys = module.state_dict().keys()
    patterns = set(map(get_pattern, keys))
    extra = [key for key in match_weights(module, weights) if key not in keys]
    if extra := [key for key in extra if get_pattern(key) in patterns]:
        raise CheckpointError(
            f'{source} has blocks that the backbone lacks: {format_examples(extra)}. '
            'Is it of a deeper network?'
        )


def load_matching_weights(module: nn.Module, weights: Mapping[str, Tensor], source: Any) -> None:
    """Load `weights` into a backbone, or raise if they are not of that network."""
    check_same_depth(module, weights, source)
    try:
        missing_keys = module.load_state_dict(match_weights(module, weights), strict=False)[0]
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise CheckpointError(f'{source} does not fit the backbone: {reason}') from error
    check_weights_loaded(module, missing_keys, source)


def check_pretrained_init(backbone: Any) -> None:
    """Raise if the backbone's 'Pretrained' `init_cfg` matches under half of its parameters.

    MMEngine only warns, also when a wrong `prefix` leaves the whole backbone random.
    """
    init_cfg = getattr(backbone, 'init_cfg', None)
    if not (isinstance(init_cfg, dict) and init_cfg.get('type') == 'Pretrained'):
        return
    source, prefix = init_cfg['checkpoint'], (init_cfg.get('prefix') or '').rstrip('.')
    content = CheckpointLoader.load_checkpoint(source, 'cpu', logger='silent')
    keys = {key.removeprefix('module.') for key in content.get('state_dict', content)}
    names = [f'{prefix}.{name}'.lstrip('.') for name, _ in backbone.named_parameters()]
    if len(missing := [name for name in names if name not in keys]) > len(names) / 2:
        raise CheckpointError(
            f'model.backbone.init_cfg loads too little: {source} lacks {format_examples(missing)}. '
            'Correct its prefix, or give the file as `backbone_weights`, which finds the prefix.'
        )


def _find_class_axes(head: nn.Module) -> dict[str, int]:
    """Map each of the head's state-dict keys that has one entry per class to that axis."""
    classifiers = []
    axes: dict[str, int] = {}
    for path, module in head.named_modules():
        if isinstance(module, ACADClassifier):
            axes |= {f'{path}.prev_weight{suffix}': 0 for suffix in ('', '_grad')}
            axes |= {f'{path}.compress_{term}.weight': 1 for term in ('weight', 'gradient')}
        if isinstance(module, ACADClassifier | MidBranch):
            classifiers.append(f'{path}.fc')
        elif isinstance(module, SPSClassifier):
            classifiers.append(f'{path}.high')
    linears = {path: layer for path, layer in head.named_modules() if isinstance(layer, nn.Linear)}
    if not classifiers:
        class_count = getattr(head, 'num_classes', None)
        classifiers = [path for path in linears if linears[path].out_features == class_count]
    return axes | {f'{path}.{name}': 0 for path in classifiers for name in ('weight', 'bias')}


def transfer_head_weights(
    saved_state: Mapping[str, Tensor],
    saved_classes: Sequence[str] | None,
    model: nn.Module,
    classes: Sequence[str] | None,
) -> dict[str, Tensor]:
    """Return the 'head.*' entries for `model`, with each known class's weights matched by name.

    A new class keeps the model's initial row. Its column in ACAD's h_w and h_g is zero, so that
    the attention stays as it was. If the saved head is of another type or width, or its classes
    cannot be matched, the result is the model's initial head.

    Args:
        saved_state: A checkpoint's state dict.
        saved_classes: Its class names. Without names on either side, rows are matched by index.
        model: A classifier with initialized weights.
        classes: The names of its classes.
    """
    initial = {key: value for key, value in model.state_dict().items() if key.startswith('head.')}
    if initial.keys() != {key for key in saved_state if key.startswith('head.')} or not initial:
        return initial
    state = {key: saved_state[key] for key in initial}
    old_names, names = (
        [normalize_name(str(name)) for name in table or ()] for table in (saved_classes, classes)
    )
    if old_names and names and old_names != names:
        old_labels = {name: label for label, name in enumerate(old_names)}
        labels = [label for label, name in enumerate(names) if name in old_labels]
        for name, axis in _find_class_axes(model.get_submodule('head')).items():
            if (key := f'head.{name}') not in state:
                continue
            saved, new = state[key].movedim(axis, 0), initial[key].movedim(axis, 0).clone()
            if (len(saved), len(new), saved.shape[1:]) != (
                len(old_names),
                len(names),
                new.shape[1:],
            ):
                return initial
            if axis == 1 and labels:
                new.zero_()
            new[labels] = saved[[old_labels[names[label]] for label in labels]].to(new)
            state[key] = new.movedim(0, axis).contiguous()
    return state if all(state[key].shape == initial[key].shape for key in state) else initial
