"""The registry and base classes of the regularizers, and their attachment by module path."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UsageError
from ..base import MISSING_PROGRESS, TrainingAwareModule, apply_dropout

# Separate from MMEngine's MODELS, where 'Dropout' names the layer inside its transformers.
REGULARISERS: dict[str, type['Regulariser']] = {}


def register[T: Regulariser](cls: type[T], type_name: str | None = None) -> type[T]:
    """Register `cls` for configs as `type_name`, by default under its class name."""
    REGULARISERS[type_name or cls.__name__] = cls
    return cls


def register_as[T: Regulariser](type_name: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that pins the `type` stored in configs and checkpoints."""
    return lambda cls: register(cls, type_name)


def check_fraction(name: str, value: float, *, allow_one: bool = False) -> float:
    if not (0 <= value < 1 or (allow_one and value == 1)):
        raise UsageError(f'{name} must be in [0, 1{"]" if allow_one else ")"}, got {value}.')
    return value


class Regulariser(TrainingAwareModule):
    """A layer that perturbs its input in training, and is by default the identity at inference."""

    needs_maps = False

    def perturb(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def penalty(self, parameters: Iterable[Tensor]) -> Tensor | None:
        """Return a term to add to the loss of the last batch, or None."""
        return None

    def forward(self, x: Tensor) -> Tensor:
        return self.perturb(x) if self.training else x

    def register_hooks(self, module: nn.Module, side: str) -> None:
        # Bound methods, unlike closures, are rebound by `deepcopy`.
        if side == 'before':
            module.register_forward_pre_hook(self._perturb_input)
        else:
            module.register_forward_hook(self._perturb_output)

    def _perturb_input(self, module: nn.Module, inputs: tuple) -> tuple:
        return self._perturb_output(module, inputs, inputs[0]), *inputs[1:]

    def _perturb_output(self, module: nn.Module, inputs: tuple, x: Any) -> Tensor:
        if not isinstance(x, Tensor) or (self.needs_maps and x.ndim != 4):
            expected = 'feature maps (B, C, H, W)' if self.needs_maps else 'one tensor'
            actual = tuple(x.shape) if isinstance(x, Tensor) else f'a {type(x).__name__}'
            raise UsageError(
                f'{type(self).__name__} needs {expected}, but got {actual} at '
                f'{type(module).__name__}. Attach it to another module.'
            )
        return self(x)


class Scheduled(Regulariser):
    """A regularizer that reads `progress`, the completed fraction of training."""

    progress: Tensor
    watched_weights: tuple[Tensor, ...] = ()  # set by `attach`, to detect an optimizer step

    def __init__(self) -> None:
        super().__init__()
        # A buffer, since a Python number would be frozen into a compiled step.
        self.register_buffer('progress', torch.zeros(()), persistent=False)

    def set_progress(self, fraction: float, epoch: int = 0) -> None:
        super().set_progress(fraction, epoch)
        self.progress.fill_(fraction)

    def _perturb_output(self, module: nn.Module, inputs: tuple, x: Any) -> Tensor:
        for weight in self.watched_weights if self.training and not self.has_progress else ():
            self._raise_if_updated(weight, MISSING_PROGRESS.format(type(self).__name__))
        return super()._perturb_output(module, inputs, x)


class BernoulliDropout(Regulariser):
    """A dropout that is defined by its rates. `rescale` divides kept units by 1 - rate."""

    def __init__(self, rescale: bool) -> None:
        super().__init__()
        self.rescale = rescale

    def rates(self, x: Tensor) -> Tensor:
        """Return the drop rates in the shape of the mask: an axis of length 1 shares its draw."""
        raise NotImplementedError

    def perturb(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rates = self.rates(x.detach().float())
        return apply_dropout(x, rates, rescale=self.rescale)


def _match_paths(model: nn.Module, pattern: str) -> list[str]:
    """Return the module paths that match `pattern`, in which a wildcard never crosses a dot."""
    paths = ['']
    for part in pattern.split('.'):
        children = [
            (name, f'{path}.{name}'.lstrip('.'))
            for path in paths
            for name, _ in model.get_submodule(path).named_children()
        ]
        paths = [path for name, path in children if fnmatchcase(name, part)]
        if not paths:
            names = ', '.join(dict.fromkeys(name for name, _ in children)) or 'nothing'
            raise UsageError(f'No module matches {pattern!r}: at {part!r} the model has {names}.')
    for path in paths:
        if type(model.get_submodule(path)).forward is nn.Module.forward:
            raise UsageError(f"{path} is a container and is never called. Try '{path}.*'.")
    return paths


def _infer_channels(module: nn.Module, side: str) -> int:
    """Return the input width of the first layer in `module`, or the output width of its last."""
    prefix, step = ('in', 1) if side == 'before' else ('out', -1)
    for layer in list(module.modules())[::step]:
        for name in (f'{prefix}_channels', f'{prefix}_features', 'num_features'):
            if isinstance(width := getattr(layer, name, None), int):
                return width
    raise UsageError(
        f'The channel count {side} {type(module).__name__} is unknown. Set channels, if the '
        'regularizer has that option, or attach it to a layer with weights.'
    )


def _find_next_convolution(model: nn.Module, module: nn.Module, side: str) -> nn.Conv2d | None:
    skipped = set(module.modules()) if side == 'after' else set()
    width = _infer_channels(module, side)
    for layer in dropwhile(lambda layer: layer is not module, model.modules()):
        if isinstance(layer, nn.Conv2d) and layer not in skipped and layer.weight.shape[1] == width:
            return layer
    return None


def _build_regularizer(
    model: nn.Module, path: str, side: str, cls: Any, options: dict
) -> Regulariser:
    module, signature = model.get_submodule(path), inspect.signature(cls)
    providers = {
        'path': lambda: path,
        'module': lambda: module,
        'channels': lambda: _infer_channels(module, side),
        'next_convolution': lambda: _find_next_convolution(model, module, side),
    }
    requested = providers.keys() & signature.parameters.keys() - options.keys()
    if unknown := options.keys() - signature.parameters.keys():
        valid_names = ', '.join(name for name in signature.parameters if name not in providers)
        raise UsageError(f'{cls.__name__} takes {valid_names}; not {", ".join(sorted(unknown))}.')
    regularizer = cls(**{name: providers[name]() for name in requested}, **options)
    regularizer.register_hooks(module, side)
    if isinstance(regularizer, Scheduled):
        regularizer.watched_weights = tuple(p for p in model.parameters() if p.requires_grad)[-1:]
    return regularizer


def attach(model: nn.Module, entries: Iterable[Mapping[str, Any]]) -> nn.ModuleList:
    """Build one regularizer for each location that an entry names, and attach it to `model`.

    An entry has a `type`, that class's options, and `before` or `after`: module paths, one or
    several. A constructor that takes `path`, `module`, `channels` or `next_convolution` is given
    those of its location. Assign the result to an attribute of the model, so that it is trained,
    moved and saved with it.
    """
    regularizers = nn.ModuleList()
    for entry in entries:
        options = dict(entry)
        name = options.pop('type', None)
        if name not in REGULARISERS:
            raise UsageError(f'type must be one of {", ".join(REGULARISERS)}, got {name!r}.')
        locations = [
            (path, side)
            for side in ('before', 'after')
            for patterns in [options.pop(side, ())]
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for path in _match_paths(model, pattern)
        ]
        if not locations:
            raise UsageError(f"{name} needs a location, such as before='head.fc'.")
        for path, side in dict.fromkeys(locations):
            regularizers.append(_build_regularizer(model, path, side, REGULARISERS[name], options))
    return regularizers
