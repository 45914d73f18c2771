"""Checks for gradient masking: a model that defeats an attack without being robust."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..attacks.ball import Ball
from ..attacks.cascade import SQUARE_NAME, run_gradient_stages
from ..attacks.losses import compute_logit_scale, cross_entropy, log_odds
from ..attacks.pgd import compute_gradient, run_pgd
from ..attacks.search import AttackBatch, AttackState
from ..attacks.surrogate import (
    compute_gradient_norms,
    differs_between_passes,
    looks_like_probabilities,
)
from ..optimization.frozen_model import FrozenModel
from .records import ImageResult, MaskingCheck

HUGE_BALL = Ball(0.5)  # around any image, it contains the uniform gray image
REQUESTED_BLACK_BOX_ATTACKS = ('square', 'transfer', 'SquareAttack')
MIN_TESTED_IMAGES = 10


def find_output_symptoms(outputs: Tensor) -> dict[str, Tensor]:
    """Return the symptoms that are visible in the clean outputs."""
    return {
        'saturated': outputs.softmax(1).amax(1) == 1,
        'probabilities': looks_like_probabilities(outputs),
    }


def find_attack_symptoms(
    model: FrozenModel, batch: AttackBatch, state: AttackState, rows: Tensor, seed: int
) -> dict[str, Tensor]:
    """Return the symptoms that attacks reveal on `batch`, which holds the `rows` of `state`."""
    images, labels, ball = batch.images, batch.labels, state.ball
    scale, symptoms = compute_logit_scale(batch.logits), dict[str, Tensor]()
    compute_clean_gradient = partial(compute_gradient, model, images, labels)
    # Logits are only scaled down: scaling up changes the attack, but reveals no masking.
    for suffix, divisor in (('', None), ('_rescaled', scale.clamp_min(1))):
        gradient = compute_clean_gradient(cross_entropy, divisor)
        symptoms.setdefault('zero_gradient', ~gradient.flatten(1).any(1))
        pgd = run_pgd(model, batch, ball, loss=cross_entropy, steps=10, seed=seed, scale=divisor)
        for name, attacked in (('fgsm', ball.step(images, gradient, 1.0, images)), ('pgd', pgd)):
            symptoms[name + suffix] = is_fooled = model.predict(attacked) != labels
            state.update_adversarials(rows[is_fooled], attacked[is_fooled], name)
    huge_state = AttackState(state.surrogate, state.batch[rows], HUGE_BALL)
    huge_state.copy_successes(state, rows)
    run_gradient_stages(huge_state, seed)
    has_no_gradient = ~compute_clean_gradient(log_odds, scale).flatten(1).any(1)
    is_unrestored = has_no_gradient
    if has_no_gradient.any() and state.surrogate.is_faithful:
        chunks = images.split(model.batch_size)
        norms = torch.cat([compute_gradient_norms(state.surrogate.forward, x) for x in chunks])
        is_unrestored = has_no_gradient & (norms == 0)
    return symptoms | {
        'zero_margin_gradient': has_no_gradient,
        'zero_surrogate_gradient': is_unrestored,
        'survives_huge_ball': huge_state.robust_mask,
        'random': differs_between_passes(model, images),
    }


def run_masking_checks(results: Sequence[ImageResult], ball: Ball) -> list[MaskingCheck]:
    """Apply the thresholds of docs/robustness.md to the recorded symptoms."""
    tested = Counter(name for result in results for name in result.symptoms)
    count = Counter(name for x in results for name, is_present in x.symptoms.items() if is_present)
    if not (correct_count := tested['saturated']):
        return []
    probe_count, checks = tested['pgd'], []
    tolerance = 0.05 * probe_count
    probed = f'of {probe_count} probed images'

    def add_check(
        name: str, flagged: bool, detail: str, undermines: bool = False, sample: str = 'pgd'
    ) -> None:
        is_tested = flagged or tested[sample] >= MIN_TESTED_IMAGES
        checks.append(MaskingCheck(name, flagged, detail, undermines, is_tested))

    n = count['saturated']
    detail = f'the top score is exactly 1 on {n} of {correct_count} correct images'
    add_check('saturated softmax', n > 0.1 * correct_count, detail, sample='saturated')
    n = count['zero_gradient']
    detail = f"cross-entropy's gradient is exactly 0 on {n} {probed}"
    add_check('zero gradients', n > tolerance, detail)
    n = max(0, *(count[f'{attack}_rescaled'] - count[attack] for attack in ('fgsm', 'pgd')))
    detail = f'scaling the logits down lets FGSM or PGD fool {n} more {probed}'
    add_check('logit scale', n > max(tolerance, 2), detail)
    detail = f'FGSM fools {count["fgsm"]} and PGD {count["pgd"]} {probed}'
    add_check('one step beats many', count['fgsm'] - count['pgd'] > max(tolerance, 2), detail)
    n, unrestored_count = count['zero_margin_gradient'], count['zero_surrogate_gradient']
    detail = f"the logits' own gradient is exactly 0 on {n} {probed}"
    detail += f', and is restored on {n - unrestored_count}' if n else ''
    add_check('no gradient', n > tolerance, detail, unrestored_count > tolerance)

    # The Square stage goes on while it succeeds, so a few successes leave little to find. Many
    # mean that the accuracy rests on a black-box attack, which is weak.
    names = Counter((result.fooled_by[ball.label] or '').partition('(')[0] for result in results)
    missed_count = sum(names[name] for name in REQUESTED_BLACK_BOX_ATTACKS)
    n, limit = names[SQUARE_NAME] + missed_count, 0.002 * len(results)
    undermines = missed_count > limit or n > max(10 * limit, 2)
    detail = f'attacks without gradients fooled {n} more images (Square tried {tested["square"]})'
    add_check('black box beats white box', n > limit, detail, undermines, 'square')
    n = count['survives_huge_ball']
    add_check(
        'huge budget', n > tolerance, f'{n} {probed} survive a radius of {HUGE_BALL.eps}', True
    )
    n = count['random']
    add_check('randomised model', n > 0, f'two passes differ on {n} {probed}', True)
    n = count['probabilities']
    detail = f'the outputs look like probabilities on {n} of {correct_count} images'
    add_check('probabilities', n == correct_count, detail, True, 'probabilities')
    return checks


def format_verdict(checks: Sequence[MaskingCheck], were_run: bool) -> str:
    if not were_run:
        return 'The masking checks were not run.'
    if not checks:
        return 'No image was classified correctly, so none was checked.'
    flagged = [check for check in checks if check.flagged]
    if names := ', '.join(check.name for check in flagged if check.undermines_reliable):
        return (
            f'Do not trust these figures ({names}): even the reliable one may be too high. '
            'This model needs an attack made for it.'
        )
    if names := ', '.join(check.name for check in flagged):
        return (
            f'Gradient masking ({names}): FGSM and PGD figures overstate robustness. '
            'Quote the reliable one, which allows for it.'
        )
    if untested_count := sum(not check.tested for check in checks):
        return (
            f'No check was flagged, but {untested_count} of {len(checks)} had too few images to '
            'test for gradient masking.'
        )
    return 'No sign of gradient masking.'
