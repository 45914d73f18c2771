"""The reliable protocol's gradient attacks: annealed PGD and APGD, on batches of runs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .losses import LOSSES, compute_margins
from .search import AttackState, select_images

APGD_MOMENTUM = 0.25
APGD_MIN_INCREASE_FRACTION = 0.75


@dataclass(frozen=True)
class Stage:
    """One run per robust image and target, on a loss that ignores the logits' scale.

    Attributes:
        targets: The number of target classes, by highest margin so far; 0 is untargeted.
        within: Skip a target whose remaining margin exceeds this multiple of the gain so far.
        temperature: The initial smoothing of ReLU's derivative in annealed PGD. None selects APGD,
            which follows the exact gradient.
        step_size: The first step's size, in units of eps.
    """

    name: str
    loss: str
    steps: int
    targets: int = 0
    within: float | None = None
    temperature: float | None = None
    step_size: float = 2.0


class _AnnealedRuns:
    """PGD runs whose step size and temperature fall to near 0. Each tensor has one row per run."""

    def __init__(self, state: AttackState, stage: Stage, runs: Tensor, points: Tensor) -> None:
        self._ball, self._stage, self.points = state.ball, stage, points
        self.indices, self._targets = runs.T
        self._clean, self._labels = (
            state.batch.images[self.indices],
            state.batch.labels[self.indices],
        )
        self._scale = state.scale[self.indices]

    def keep_rows(self, rows: Tensor) -> None:
        vars(self).update({k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)})

    def compute_loss(self, logits: Tensor) -> Tensor:
        return LOSSES[self._stage.loss](logits / self._scale, self._labels, self._targets)

    def compute_margins(self, logits: Tensor) -> Tensor:
        return compute_margins(logits / self._scale, self._labels)

    def take_step(self, step: int, loss: Tensor, gradient: Tensor) -> None:
        fraction = (1 + math.cos(math.pi * step / self._stage.steps)) / 2
        size = self._stage.step_size * fraction
        self.points = self._ball.step(self.points, gradient, size, self._clean)


def compute_checkpoint_windows(steps: int) -> list[int]:
    """Return, for each step from 0, the length of APGD's window that ends there, or 0."""
    windows = [0] * (steps + 1)
    length, shrink, shortest = (max(int(fraction * steps), 1) for fraction in (0.22, 0.03, 0.06))
    end = length
    while end <= steps:
        windows[end] = length
        length = max(length - shrink, shortest)
        end += length
    return windows


class _APGDRuns(_AnnealedRuns):
    """Runs of APGD (Croce and Hein, ICML 2020, Algorithm 1), each with its own step size."""

    def __init__(self, state: AttackState, stage: Stage, runs: Tensor, points: Tensor) -> None:
        super().__init__(state, stage, runs, points)
        zeros, self._windows = points.new_zeros(len(runs)), compute_checkpoint_windows(stage.steps)
        self._previous = self._best_points = self._best_gradient = points
        self._last_loss = self._checkpoint_loss = self._increase_count = zeros
        self._best_loss, self._step_size = zeros - torch.inf, zeros + stage.step_size
        self._was_halved = zeros == 0

    def take_step(self, step: int, loss: Tensor, gradient: Tensor) -> None:
        points, is_best = self.points, loss > self._best_loss
        self._best_points = select_images(is_best, points, self._best_points)
        self._best_gradient = select_images(is_best, gradient, self._best_gradient)
        self._best_loss = torch.where(is_best, loss, self._best_loss)
        if step:
            self._increase_count = self._increase_count + (loss > self._last_loss)
            self._last_loss = loss
        if window := self._windows[step]:
            is_stalled = ~self._was_halved & (self._best_loss <= self._checkpoint_loss)
            halve = is_stalled | (self._increase_count <= APGD_MIN_INCREASE_FRACTION * window)
            self._was_halved, self._checkpoint_loss = halve, self._best_loss
            self._increase_count = torch.zeros_like(loss)
            self._step_size = torch.where(halve, self._step_size / 2, self._step_size)
            points = select_images(halve, self._best_points, points)
            gradient = select_images(halve, self._best_gradient, gradient)
        moved = self._ball.step(points, gradient, self._step_size.view(-1, 1, 1, 1), self._clean)
        if step:
            moved = moved.lerp(2 * points - self._previous, APGD_MOMENTUM)
        self.points, self._previous = self._ball.project(moved, self._clean), points


def _run_batch(state: AttackState, stage: Stage, runs: Tensor, starts: Tensor, bf16: bool) -> None:
    active = (_APGDRuns if stage.temperature is None else _AnnealedRuns)(state, stage, runs, starts)
    # Successes wait on the device until the next synchronization.
    candidates, is_candidate = starts, starts.new_zeros(len(runs), dtype=torch.bool)
    for step in range(stage.steps + 1):
        points, is_last = active.points, step == stage.steps
        if is_last:
            logits = state.surrogate.compute_logits(points)
        else:
            temperature = (stage.temperature or 0) * (1 - (step + 1) / stage.steps)
            logits, loss, gradient = state.surrogate.backpropagate(
                points, active.compute_loss, temperature=temperature, bf16=bf16
            )
            active.take_step(step, loss, gradient)
        margins = active.compute_margins(logits)
        indices = active.indices[:, None].expand_as(margins)
        state.best_margins.scatter_reduce_(0, indices, margins, 'amax')
        is_misclassified = margins.amax(1) >= 0
        candidates = select_images(is_misclassified, points, candidates)
        is_candidate = is_candidate | is_misclassified
        if (is_last or (step + 1) % state.sync_interval == 0) and is_candidate.any():
            rows = is_candidate.nonzero()[:, 0]
            state.update_adversarials(active.indices[rows], candidates[rows], stage.name)
            if not len(rows := state.robust_mask[active.indices].nonzero()[:, 0]):
                return
            active.keep_rows(rows)
            candidates, is_candidate = active.points, is_candidate.new_zeros(len(rows))


def run_stage(
    state: AttackState,
    stage: Stage,
    runs: Tensor,
    seed: tuple[int, ...] = (),
    starts: Tensor | None = None,
    bf16: bool = False,
) -> None:
    """Attack once for each (image index, target class) row of `runs`, and record it in `state`.

    A run begins at its row of `starts`, or else at a random point. It ends once its image is
    fooled, by any run.
    """
    pending, batch_size = torch.arange(len(runs), device=runs.device), state.model.batch_size
    while len(pending := pending[state.robust_mask[runs[pending, 0]]]):
        rows, pending = pending[:batch_size], pending[batch_size:]
        indices, targets = runs[rows].T
        if starts is None:
            keys = state.batch.sample_ids[indices] * state.model.num_classes + targets
            points = state.ball.draw_start(state.batch.images[indices], keys, seed)
        _run_batch(state, stage, runs[rows], points if starts is None else starts[rows], bf16)
