"""Attacks with a fixed number of gradient steps, for evaluation and for adversarial training."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..optimization.frozen_model import Forward, FrozenModel, backpropagate
from .ball import Ball, InputSpace
from .losses import Loss, compute_logit_scale, cross_entropy, log_odds
from .search import AttackBatch

TRANSFER_STEPS = 20
SCAN_FRACTIONS = torch.logspace(-4, 0, 42).tolist()  # of the input range, a factor of 1.25 apart
BISECTION_STEPS = 7
TRADES_NOISE_STD = 0.001


def compute_gradient(
    model: FrozenModel, points: Tensor, labels: Tensor, loss: Loss, scale: Tensor | None = None
) -> Tensor:
    """Return the input gradient of an untargeted `loss` on the logits divided by `scale`."""
    scale = points.new_ones(len(points), 1) if scale is None else scale

    def bind_loss(labels: Tensor, scale: Tensor) -> Forward:
        return lambda logits: loss(logits / scale, labels, labels)

    batches = zip(*(values.split(model.batch_size) for values in (points, labels, scale)))
    return torch.cat([backpropagate(model.optimized, x, bind_loss(y, s))[2] for x, y, s in batches])


def run_pgd(
    model: FrozenModel,
    batch: AttackBatch,
    ball: Ball,
    *,
    loss: Loss,
    steps: int,
    seed: int | None,
    step_size: float = 0.25,
    scale: Tensor | None = None,
) -> Tensor:
    """Run PGD (Madry et al., 2018) with `step_size` * eps, from a random start if it has a seed."""
    clean = batch.images
    points = clean if seed is None else ball.draw_start(clean, batch.sample_ids, seed)
    for _ in range(steps):
        gradient = compute_gradient(model, points, batch.labels, loss, scale)
        points = ball.step(points, gradient, step_size, clean)
    return points


def run_transfer(batch: AttackBatch, *, model: FrozenModel, ball: Ball, seed: int) -> Tensor:
    """Attack a source `model` without early stopping, since marginal successes seldom transfer."""
    moved = AttackBatch(*(values.to(model.device) for values in vars(batch).values()))
    scale = compute_logit_scale(model.compute_logits(moved.images))
    images = run_pgd(
        model, moved, ball, loss=log_odds, steps=TRANSFER_STEPS, seed=seed, scale=scale
    )
    return images.to(batch.images)


@torch.no_grad()
def find_minimal_radius(model: FrozenModel, batch: AttackBatch, space: InputSpace) -> Tensor:
    """Return Delta_adv of ACAD's Eq. 10, in the units of `space`; NaN if the class never changes.

    It is the smallest L-inf step along the FGSM direction that changes the prediction. The class
    can change back at a larger step, so a scan finds the first change and bisection refines it.
    """
    predictions, (low, high) = batch.logits.argmax(1), space.clip_values
    direction = compute_gradient(model, batch.images, predictions, cross_entropy).sign()
    start = space.from_pixels(batch.images)
    lower = start.new_zeros(len(batch))
    upper = torch.full_like(lower, torch.nan)

    def update_bounds(indices: Tensor, radii: Tensor) -> None:
        moved = (start[indices] + radii.view(-1, 1, 1, 1) * direction[indices]).clamp(low, high)
        is_changed = model.predict(space.to_pixels(moved)) != predictions[indices]
        upper[indices] = torch.where(is_changed, radii, upper[indices])
        lower[indices] = torch.where(is_changed, lower[indices], radii)

    for fraction in SCAN_FRACTIONS:
        indices = upper.isnan().nonzero()[:, 0]
        update_bounds(indices, start.new_full((len(indices),), fraction * (high - low)))
    indices = upper.isfinite().nonzero()[:, 0]
    for _ in range(BISECTION_STEPS):
        update_bounds(indices, (lower[indices] + upper[indices]) / 2)
    return upper


def compute_divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """Return each image's KL(softmax(clean_logits) || softmax(logits))."""
    clean, other = (z.float().log_softmax(1) for z in (clean_logits, logits))
    return F.kl_div(other, clean, reduction='none', log_target=True).sum(1)


def _add_noise(images: Tensor, radius: float) -> Tensor:
    return (images + torch.empty_like(images).uniform_(-radius, radius)).clamp_(0, 1)


def _create_loss(targets: Tensor) -> Forward:
    return partial(F.cross_entropy, target=targets, reduction='none')


def _ascend(
    forward: Forward, loss: Forward, points: Tensor, center: Tensor, ball: Ball, sizes: list[float]
) -> Tensor:
    for size in sizes:
        points = ball.step(points, backpropagate(forward, points, loss)[2], size, center)
    return points


def run_n_fgsm(
    forward: Forward, images: Tensor, targets: Tensor, eps: float, *, noise: float
) -> Tensor:
    """Run N-FGSM (de Jorge et al., 2022, Algorithm 1): uniform `noise` * `eps`, then one step.

    The ball is centered on the noisy image, so the perturbation may exceed `eps`, by design.
    """
    noisy = _add_noise(images, noise * eps)
    return _ascend(forward, _create_loss(targets), noisy, noisy, Ball(eps), [1.0])


def run_madry_pgd(
    forward: Forward, images: Tensor, targets: Tensor, eps: float, *, steps: int, step_size: float
) -> Tensor:
    """Run PGD (Madry et al., 2018, section 2.1), with `step_size` in units of `eps`."""
    start = _add_noise(images, eps)
    return _ascend(forward, _create_loss(targets), start, images, Ball(eps), [step_size] * steps)


def run_trades_pgd(
    forward: Forward, images: Tensor, eps: float, *, steps: int, step_size: float
) -> Tensor:
    """Maximize the divergence from the clean output (Zhang et al., 2019, Algorithm 1)."""
    with torch.no_grad():
        loss = partial(compute_divergence, forward(images))
    start = images + TRADES_NOISE_STD * torch.randn_like(images)
    return _ascend(forward, loss, start, images, Ball(eps), [step_size] * steps)
