"""The measurements that run through ART."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from art.attacks import evasion
from torch import Tensor

from ..attacks import art_attacks
from ..attacks.art_estimator import EarlyStoppingPGD, UniformStarts
from ..attacks.ball import PIXELS, Ball, InputSpace
from ..attacks.search import AttackBatch
from .config import RobustnessConfig
from .target import EvaluationTarget, Measurement

PGD_STEPS = 10
SQUARE_QUERIES = 1000
JSMA_OPTIONS = {'theta': 0.1, 'gamma': 0.1}
NEWTONFOOL_OPTIONS = {'max_iter': 5, 'eta': 0.01}


class ArtFactory:
    """Creates measurements as published (raw logits, predicted labels, z-scores), or in pixels."""

    def __init__(self, target: EvaluationTarget, config: RobustnessConfig, protocol: str) -> None:
        self._target, self._config, self._protocol = target, config, protocol
        self._as_published = protocol == 'paper'

    def _bind_attack(self, attack_class: type, space: InputSpace, **options: Any) -> Callable:
        return partial(
            art_attacks.run_art_attack,
            self._target.raw_model if self._as_published else self._target.model,
            attack_class=attack_class,
            space=space,
            # JSMA would read the true labels as its targets.
            uses_labels=not self._as_published and attack_class is not evasion.SaliencyMapMethod,
            bf16=self._config.bf16,
            # The authors' script gives NewtonFool logits, though it is defined on probabilities.
            uses_probabilities=not self._as_published
            and attack_class.__name__ in art_attacks.PROBABILITY_ATTACKS,
            **options,
        )

    def _create(self, name: str, run: Callable, passes: float, **fields: Any) -> Measurement:
        if self._as_published:
            name, fields = f'paper-{name}', fields | {'as_published': True}
        return Measurement(name, self._protocol, run, passes, **fields)

    def _create_budget(self, eps: float, space: InputSpace) -> tuple[Ball, dict[str, Any]]:
        """Return the ball in pixel units, and ART's arguments for it in the units of `space`."""
        norm = self._config.norm
        ball = space.create_ball(eps) if norm == 'Linf' else Ball(eps, norm)
        return ball, {'eps': eps, 'norm': art_attacks.ART_NORMS[norm]}

    def create_fgsm(self, eps: float, space: InputSpace = PIXELS, note: str = '') -> Measurement:
        ball, budget = self._create_budget(eps, space)
        run = self._bind_attack(evasion.FastGradientMethod, space, eps_step=eps, **budget)
        return self._create('fgsm', run, 2, ball=ball, note=note, options={'eps': eps})

    def create_pgd(self, eps: float, space: InputSpace = PIXELS, note: str = '') -> Measurement:
        ball, budget = self._create_budget(eps, space)
        step_size = eps / (PGD_STEPS if self._as_published else 4)
        options = {'max_iter': PGD_STEPS, 'eps_step': step_size}
        attack = self._bind_attack(EarlyStoppingPGD, space, **budget, **options)
        starts = UniformStarts(seed := self._config.seed)

        def run_pgd(batch: AttackBatch) -> Tensor:
            if ball.norm == 'Linf':
                noise = starts.draw_noise(batch, eps)
            else:
                noise = ball.draw_start(batch.images, batch.sample_ids, seed) - batch.images
            return attack(batch, noise=noise.cpu(), can_stop=batch.is_correct.cpu())

        reported = {'eps': eps, 'num_random_init': 1, **options}
        return self._create('pgd', run_pgd, PGD_STEPS + 1, ball=ball, note=note, options=reported)

    def create_square(self, eps: float) -> Measurement:
        ball, options = Ball(eps, self._config.norm), {'max_iter': SQUARE_QUERIES}
        run = partial(art_attacks.run_square, self._target.model, ball=ball, queries=SQUARE_QUERIES)
        note = '' if ball.norm == 'Linf' else 'in the largest cube inside the L2 ball'
        return self._create(
            'square', run, SQUARE_QUERIES / 2, ball=ball, note=note, options=options
        )

    def create_jsma(self, space: InputSpace = PIXELS) -> Measurement:
        # Each round raises two values by theta, and they take about five rounds to saturate.
        round_count = JSMA_OPTIONS['gamma'] * math.prod(self._target.shape) / 2 * 5
        run = self._bind_attack(evasion.SaliencyMapMethod, space, **JSMA_OPTIONS)
        note = 'changes up to 10% of the values, by any amount'
        return self._create('jsma', run, 1.5 * round_count, note=note, options=JSMA_OPTIONS)

    def create_newtonfool(self, space: InputSpace = PIXELS) -> Measurement:
        run = self._bind_attack(evasion.NewtonFool, space, **NEWTONFOOL_OPTIONS)
        return self._create('newtonfool', run, 8, note='no budget', options=NEWTONFOOL_OPTIONS)

    def create_requested(self, attack: str | dict, radii: list[float]) -> Iterator[Measurement]:
        """Yield the measurements for one entry of `RobustnessConfig.attacks`."""
        if isinstance(attack, dict):
            yield from self._create_from_class(dict(attack), radii)
        elif attack in ('jsma', 'newtonfool'):
            yield getattr(self, f'create_{attack}')()
        else:
            yield from map(getattr(self, f'create_{attack}'), radii)

    def _create_from_class(self, options: dict, radii: list[float]) -> Iterator[Measurement]:
        attack_class = art_attacks.get_attack_class(options.pop('type'))
        parameter_names = art_attacks.get_parameter_names(attack_class)
        arguments = ','.join(f'{key}={value}' for key, value in options.items())
        name = attack_class.__name__ + (f'({arguments})' if arguments else '')
        options = art_attacks.DEFAULT_OPTIONS.get(attack_class.__name__, {}) | options
        passes = options.get('max_iter', 100)
        if 'targeted' in parameter_names:
            options['targeted'] = False  # a few of ART's attacks are targeted by default
        # Built now, so that ART rejects invalid options before any attack runs.
        art_attacks.build_attack(self._target.model, self._target.shape, attack_class, **options)
        if not art_attacks.accepts_radius(attack_class):
            run = self._bind_attack(attack_class, PIXELS, **options)
            yield self._create(name, run, passes, note='no budget', options=options)
            return
        for eps in radii:
            ball, budget = self._create_budget(eps, PIXELS)
            budget['eps_step'] = eps / 4  # ART's default of 0.1 exceeds most radii
            budget = {key: budget[key] for key in budget.keys() & parameter_names}
            run = self._bind_attack(attack_class, PIXELS, **budget | options)
            yield self._create(name, run, passes, ball=ball, options=options)
