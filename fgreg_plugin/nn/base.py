"""The tensor functions and the base class that the methods share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UsageError

MISSING_PROGRESS = (
    '{} depends on the training progress. Call set_progress(fraction) on the model of '
    'create_model, or fgreg_plugin.nn.set_progress(model, fraction, epoch), before the first step.'
)


def draw_keep_mask(drop_rate: Tensor) -> Tensor:
    """Draw a boolean mask in which each element is False with probability `drop_rate`."""
    # Half-precision draws are too coarse to give the requested rate.
    return torch.rand(drop_rate.shape, dtype=torch.float32, device=drop_rate.device) >= drop_rate


def apply_dropout(values: Tensor, drop_rate: Tensor, *, rescale: bool) -> Tensor:
    """Zero `values` at random, with one draw for each element of the broadcast `drop_rate`."""
    mask = draw_keep_mask(drop_rate)
    return values * (mask / (1 - drop_rate) if rescale else mask).to(values.dtype)


def standardize_channels(features: Tensor) -> Tensor:
    """Give each position of (B, C, ...) zero mean and unit variance over the channels."""
    return F.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)


class TrainingAwareModule(nn.Module):
    """A module that needs state from the training loop. Runners call its `set_progress`."""

    has_progress = False
    _initial_weight: Tensor | None = None

    def set_progress(self, fraction: float, epoch: int = 0) -> None:
        """Receive the completed fraction of training and the epoch's index, before a step."""
        self.has_progress = True

    @torch.compiler.disable
    def _raise_if_updated(self, weight: Tensor, message: str) -> None:
        """Raise once `weight` has changed. Until then a pass is correct without that state."""
        if self._initial_weight is None:
            self._initial_weight = weight.detach().clone()
        elif not torch.equal(self._initial_weight.to(weight), weight):
            raise UsageError(message)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._initial_weight = None  # loading changes the weight, but is not an optimizer step
        super()._load_from_state_dict(*args, **kwargs)


def set_progress(model: nn.Module, fraction: float, epoch: int = 0) -> None:
    """Pass the training progress to SPS and to every regularizer in `model`."""
    for module in model.modules():
        if isinstance(module, TrainingAwareModule):
            module.set_progress(fraction, epoch)
