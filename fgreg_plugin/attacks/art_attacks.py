"""ART's evasion attacks, as functions from a batch to attacked images in pixel units."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks import evasion
from torch import Tensor

from ..errors import UsageError, suggest_name
from ..optimization.frozen_model import FrozenModel
from .art_estimator import FastClassifier
from .ball import PIXELS, Ball, InputSpace
from .search import AttackBatch

ART_NORMS = {'Linf': np.inf, 'L2': 2}
# Each of these is tested to fool a model.
SUPPORTED_ATTACKS = (
    *('AutoAttack', 'AutoProjectedGradientDescent', 'BasicIterativeMethod', 'BoundaryAttack'),
    *('CarliniL0Method', 'CarliniL2Method', 'CarliniLInfMethod', 'DeepFool', 'ElasticNet'),
    *('FastGradientMethod', 'HopSkipJump', 'MomentumIterativeMethod', 'NewtonFool', 'PixelAttack'),
    *('ProjectedGradientDescent', 'ProjectedGradientDescentNumpy', 'SaliencyMapMethod', 'SimBA'),
    *('ProjectedGradientDescentPyTorch', 'RescalingAutoConjugateGradient', 'SignOPTAttack'),
    *('SpatialTransformation', 'SquareAttack', 'ThresholdAttack', 'UniversalPerturbation'),
    'Wasserstein',
)
# With ART's own defaults, these return the images unchanged.
DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    'CarliniLInfMethod': dict(learning_rate=0.1, initial_const=1.0, max_iter=30),
    'SpatialTransformation': dict(
        max_translation=10.0, num_translations=3, max_rotation=30.0, num_rotations=5
    ),
}
PROBABILITY_ATTACKS = ('NewtonFool', 'SimBA')
SINGLE_IMAGE_ATTACKS = ('SimBA',)


def get_attack_class(name: str) -> type:
    if name in SUPPORTED_ATTACKS:
        return getattr(evasion, name)
    if inspect.isclass(getattr(evasion, name, None)):
        raise UsageError(
            f"`attacks` has ART's {name}, which is not supported: it needs other inputs or another "
            'kind of model, or does not attack. docs/api.md lists the supported ones.'
        )
    raise UsageError(
        f'`attacks` has {name!r}, which is not a class in art.attacks.evasion.'
        + suggest_name(name, SUPPORTED_ATTACKS)
    )


def get_parameter_names(attack_class: type) -> set[str]:
    return set(inspect.signature(attack_class).parameters)


def accepts_radius(attack_class: type) -> bool:
    """Return whether its `eps` is an L-inf or L2 radius. Wasserstein's, for example, is not."""
    parameters = inspect.signature(attack_class).parameters
    norm = parameters['norm'].default if 'norm' in parameters else np.inf
    return 'eps' in parameters and norm in ART_NORMS.values()


@contextmanager
def _convert_art_errors(attack_class: type) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError, NotImplementedError) as error:
        raise UsageError(f"ART's {attack_class.__name__} cannot run here: {error}") from error


def build_attack(
    model: FrozenModel,
    shape: tuple[int, ...],
    attack_class: type,
    space: InputSpace = PIXELS,
    bf16: bool = False,
    uses_probabilities: bool = False,
    **options: Any,
) -> Any:
    name = attack_class.__name__
    estimator = FastClassifier(model, shape, space, bf16, uses_probabilities)
    batch_size = 1 if name in SINGLE_IMAGE_ATTACKS else model.batch_size
    defaults = {'batch_size': batch_size, 'verbose': False}
    defaults = {key: defaults[key] for key in defaults.keys() & get_parameter_names(attack_class)}
    with _convert_art_errors(attack_class):
        return attack_class(estimator, **defaults | options)


def run_art_attack(
    model: FrozenModel,
    batch: AttackBatch,
    attack_class: type,
    space: InputSpace = PIXELS,
    uses_labels: bool = True,
    **options: Any,
) -> Tensor:
    """Run an attack in the units of `space`. Without labels, it attacks the predicted class."""
    x = space.from_pixels(batch.images).cpu().numpy()
    y = F.one_hot(batch.labels.cpu(), model.num_classes).float().numpy()
    attack = build_attack(model, x.shape[1:], attack_class, space, **options)
    if not options.get('uses_probabilities'):
        attack.estimator.cache_outputs(x, batch.logits.cpu().numpy())
    call_count = len(x) if attack_class.__name__ in SINGLE_IMAGE_ATTACKS else 1
    with _convert_art_errors(attack_class):
        attacked = [
            attack.generate(x=images, y=labels if uses_labels else None)
            for images, labels in zip(np.split(x, call_count), np.split(y, call_count))
        ]
    return space.to_pixels(torch.from_numpy(np.concatenate(attacked)).to(batch.images))


def run_square(model: FrozenModel, batch: AttackBatch, ball: Ball, queries: int) -> Tensor:
    """Run the L-inf Square attack (Andriushchenko et al., 2020) in the largest cube in `ball`."""
    channels, height, width = batch.images.shape[1:]
    eps = ball.min_eps / (1 if ball.norm == 'Linf' else (channels * height * width) ** 0.5)
    # ART fails unless the first square is smaller than the shorter side.
    first_fraction = min(0.8, (min(height, width) - 1) ** 2 / (height * width))
    if eps == 0 or first_fraction == 0:
        return batch.images
    options: dict[str, Any] = {'eps': eps, 'max_iter': queries, 'p_init': first_fraction}
    return run_art_attack(model, batch, evasion.SquareAttack, nb_restarts=1, **options)
