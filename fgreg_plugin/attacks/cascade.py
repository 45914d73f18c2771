"""Attack ensembles: the `reliable` protocol's cascade, and standard AutoAttack."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..optimization.frozen_model import FrozenModel
from .ball import Ball
from .gradient_search import Stage, run_stage
from .search import AttackBatch, AttackState
from .square import run_square

# A high temperature finds more on networks trained at a large eps, and a low one on deep networks
# at a small eps, so the stages alternate.
STAGES = (
    Stage('pgd-ce', 'log_odds', steps=8, temperature=0.3),
    Stage('pgd-margin-short', 'targeted_margin', steps=3, targets=9, temperature=0.3),
    Stage('pgd-margin', 'targeted_margin', steps=20, targets=3, within=2, temperature=0.1),
    Stage('pgd-margin-close', 'targeted_margin', steps=40, targets=9, within=0.25, temperature=0.3),
    Stage('apgd-dlr-close', 'targeted_dlr', steps=100, targets=2, within=0.1),
)
SQUARE_NAME = 'square-stage'
SQUARE_QUERIES, SQUARE_MAX_ROUNDS = 300, 5
SQUARE_TIER_FRACTION = 0.1
REFINEMENT = Stage('pgd-after-square', 'targeted_margin', 20, temperature=0.1, step_size=0.5)
TYPICAL_PASSES = 120  # gradient passes per robust image, on average
AUTOATTACK_PASSES = 5000  # in the worst case: 1,900 gradients and 5,900 forward passes


def _select_runs(state: AttackState, stage: Stage) -> Tensor:
    """Return (image, target) rows, best targets first, since a success cancels the others."""
    indices = state.get_robust_indices()
    target_count = min(max(stage.targets, 1), state.model.num_classes - 1)
    margins, targets = state.best_margins[indices].topk(target_count)
    runs = torch.stack([indices.expand(target_count, -1), targets.T], dim=2)
    if not stage.targets:
        runs[..., 1] = 0  # only seeds the start, which must not depend on rounding
    if stage.within is None:
        return runs.flatten(0, 1)
    gains = margins - state.clean_margins[indices].gather(1, targets)
    return runs[(-margins <= stage.within * gains).T]


def run_gradient_stages(
    state: AttackState, seed: int, bf16: bool = False, on_step: Callable[[str], object] = str
) -> None:
    """Attack the robust images of `state`. With `bf16`, the stages with `within` stay in fp32."""
    for index, stage in enumerate(STAGES):
        on_step(stage.name)
        if state.ball.eps != 0:
            uses_bf16 = bf16 and stage.within is None
            run_stage(state, stage, _select_runs(state, stage), (seed, index), bf16=uses_bf16)


def run_square_stage(state: AttackState, seed: int, min_tier_size: int) -> Tensor:
    """Attack without gradients while that fools images, and return which images were tried.

    A round takes the robust images in tiers, closest to the boundary first, and ends at the first
    tier without a success. A round with a success is followed by another, with twice the queries
    if Square succeeded without the gradient steps that refine its result.
    """
    was_tried, query_count = torch.zeros_like(state.robust_mask), SQUARE_QUERIES
    for round_index in range(SQUARE_MAX_ROUNDS if state.ball.eps != 0 else 0):
        indices, square_count = state.get_robust_indices(), state.fooled_by.count(SQUARE_NAME)
        indices = indices[state.best_margins[indices].amax(1).argsort(descending=True)]
        tier_size = max(round(SQUARE_TIER_FRACTION * len(indices)), min_tier_size)
        for tier in indices.split(tier_size) if len(indices) else ():
            was_tried[tier] = True
            for rows in tier.split(state.model.batch_size):
                round_seed = seed * SQUARE_MAX_ROUNDS + round_index
                points, targets = run_square(state, rows, query_count, round_seed, SQUARE_NAME)
                # Square finds regions that gradient steps miss, but is slow to reach their optimum.
                run_stage(state, REFINEMENT, torch.stack([rows, targets], 1), starts=points)
            if state.robust_mask[tier].all():
                break
        if state.robust_mask[indices].all():
            break
        if state.fooled_by.count(SQUARE_NAME) > square_count:
            query_count *= 2
    return was_tried


def run_autoattack(batch: AttackBatch, *, model: FrozenModel, ball: Ball, seed: int) -> Tensor:
    """Run the standard ensemble (Croce and Hein, 2020): APGD-CE, APGD-T, FAB-T and Square."""
    from pyautoattack import AutoAttack

    options = {'eps': ball.min_eps, 'norm': ball.norm, 'seed': seed, 'device': model.device}
    attack = AutoAttack(model.reference, **options)
    target_count = min(9, model.num_classes - 1)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = target_count
    images = batch.images.contiguous()
    return attack.run_standard_evaluation(images, batch.labels, batch_size=model.batch_size)[0]
