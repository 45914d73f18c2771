"""Converts a `RobustnessConfig` into the list of measurements."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..attacks.ball import PIXELS, Ball
from ..attacks.cascade import AUTOATTACK_PASSES, TYPICAL_PASSES, run_autoattack
from ..attacks.corruptions import CORRUPTIONS, SEVERITIES, apply_corruption
from ..attacks.pgd import TRANSFER_STEPS, run_transfer
from ..errors import UsageError
from .config import DEFAULT_EPS, RobustnessConfig
from .target import EvaluationTarget, Measurement

if TYPE_CHECKING:
    from .art_measurements import ArtFactory

PAPER_PGD_EPS = {'fmnist': 0.03, 'cifar': 8 / 255, 'fine-grained': 2 / 255, 'imagenet': 8 / 255}
PAPER_FGSM_EPS = (0.03, 0.01, 0.06, 0.12, 0.25)  # the tables' radius, then our points for Fig. 11


@dataclass(frozen=True)
class AttackPlan:
    """`balls` are the budgets of the reliable accuracies; the first gives the headline."""

    balls: list[Ball]
    measurements: list[Measurement]
    paper_setup: str | None

    @property
    def passes(self) -> dict[str, float]:
        """The approximate number of gradient passes of each part, on a robust image."""
        passes = {measurement.key: measurement.passes for measurement in self.measurements}
        return {'reliable': TYPICAL_PASSES * len(self.balls), **passes}


def _infer_paper_setup(target: EvaluationTarget) -> str:
    if target.has_small_images:
        return 'fmnist' if target.shape[0] == 1 else 'cifar'
    return 'imagenet' if target.model.num_classes == 1000 else 'fine-grained'


def _load_art(target: EvaluationTarget, config: RobustnessConfig, protocol: str) -> 'ArtFactory':
    from .art_measurements import ArtFactory

    return ArtFactory(target, config, protocol)


def _plan_paper(
    target: EvaluationTarget, config: RobustnessConfig, setup: str
) -> Iterator[Measurement]:
    """Yield the attacks of ACAD's Table 5 or 6. The user's own radii are in pixel units."""
    art, space = _load_art(target, config, 'paper'), target.space
    is_table_5 = setup in ('fmnist', 'cifar')

    def describe_units(eps: float) -> str:
        if space.is_pixels:
            return '' if is_table_5 else 'units assumed'
        return f'{Ball(eps).label} in z-scores' + ('' if is_table_5 else ' (assumed)')

    if config.eps:
        yield from (art.create_fgsm(eps, PIXELS) for eps in config.eps)
        yield from (art.create_pgd(eps, PIXELS) for eps in config.eps)
    else:
        yield art.create_pgd(PAPER_PGD_EPS[setup], space, describe_units(PAPER_PGD_EPS[setup]))
        yield from (art.create_fgsm(eps, space, describe_units(eps)) for eps in PAPER_FGSM_EPS)
    if is_table_5:
        yield from (art.create_jsma(space), art.create_newtonfool(space))


def _plan_corruptions(channels: int, seed: int) -> Iterator[Measurement]:
    if channels not in (1, 3):
        raise UsageError(f'Corruptions need images of 1 or 3 channels, got {channels}.')
    for name, (_, strengths) in CORRUPTIONS.items():
        for severity, strength in zip(SEVERITIES, strengths):
            yield Measurement(
                f'{name}-{severity}',
                'corruptions',
                partial(apply_corruption, name=name, severity=severity, seed=seed),
                passes=0.5,
                on_all_images=True,
                note='not comparable with ImageNet-C',
                options={'corruption': name, 'severity': severity, 'strength': strength},
            )


def _plan_radius(
    target: EvaluationTarget, config: RobustnessConfig, ball: Ball
) -> Iterator[Measurement]:
    """Yield the measurements that the requested protocols make within `ball`."""
    if 'autoattack' in config.protocol:
        if find_spec('pyautoattack') is None:
            raise UsageError('The autoattack protocol needs an extra: pip install pyautoattack')
        if target.model.num_classes < 4:
            raise UsageError("AutoAttack needs four classes or more. Use `protocol` 'reliable'.")
        run = partial(run_autoattack, model=target.model, ball=ball, seed=config.seed)
        yield Measurement('autoattack', 'autoattack', run, AUTOATTACK_PASSES, ball)
    if 'blackbox' in config.protocol:
        yield _load_art(target, config, 'blackbox').create_square(ball.min_eps)
    if target.source_model:
        run = partial(run_transfer, model=target.source_model, ball=ball, seed=config.seed)
        yield Measurement('transfer', 'blackbox', run, TRANSFER_STEPS, ball)


def create_plan(target: EvaluationTarget, config: RobustnessConfig) -> AttackPlan:
    measurements: list[Measurement] = []
    balls, paper_setup = [Ball(eps, config.norm) for eps in config.eps], None
    if 'paper' in config.protocol:
        paper_setup = config.paper_setup or _infer_paper_setup(target)
        measurements += _plan_paper(target, config, paper_setup)
        balls = balls or [target.space.create_ball(PAPER_PGD_EPS[paper_setup])]
    balls = balls or [Ball(DEFAULT_EPS[config.norm], config.norm)]

    radii = [ball.min_eps for ball in balls]  # the other attacks have one radius for all channels
    for eps in radii:
        measurements += _plan_radius(target, config, Ball(eps, config.norm))
    for attack in config.attacks:
        measurements += _load_art(target, config, 'attacks').create_requested(attack, radii)
    if 'corruptions' in config.protocol:
        measurements += _plan_corruptions(target.shape[0], config.seed)

    balls += [measurement.ball for measurement in measurements if measurement.ball]
    unique = {measurement.key: measurement for measurement in measurements}
    return AttackPlan(list(dict.fromkeys(balls)), list(unique.values()), paper_setup)
