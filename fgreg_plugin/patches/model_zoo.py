"""Patches that two of MMPretrain's families need to train with ACAD, and to load strictly."""

from typing import Any

from mmpretrain.engine import Lamb
from mmpretrain.models import SwinTransformerV2

step_upstream = Lamb.step


def _step_with_scalar_parameters(optimizer: Any, closure: Any = None) -> Any:
    """Give scalars such as ACAD's a1..a3 shape (1,) during a step, whose division needs an axis."""
    weights = (weight for group in optimizer.param_groups for weight in group['params'])
    scalars = [weight for weight in weights if weight.ndim == 0 and weight.grad is not None]

    def reshape_scalars(shape: tuple[int, ...]) -> None:
        for weight in scalars:
            gradient, weight.grad = weight.grad, None
            weight.data = weight.data.view(shape)
            weight.grad = gradient.view(shape)

    reshape_scalars((1,))
    try:
        return step_upstream(optimizer, closure)
    finally:
        reshape_scalars(())


def _keep_position_tables(backbone: Any, state_dict: dict, prefix: str, *args: Any) -> None:
    """Load the model's own tables. Deleting the saved ones makes a strict load miss their keys."""
    for key, table in backbone.state_dict(prefix=prefix).items():
        if key.endswith(('relative_position_index', 'relative_coords_table')):
            state_dict[key] = table


Lamb.step = _step_with_scalar_parameters
SwinTransformerV2._delete_reinit_params = _keep_position_tables
