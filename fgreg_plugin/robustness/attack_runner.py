"""Executes an `AttackPlan` on one group of images."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from ..attacks.ball import Ball
from ..attacks.cascade import SQUARE_NAME, STAGES, run_gradient_stages, run_square_stage
from ..attacks.pgd import find_minimal_radius
from ..attacks.search import AttackBatch, AttackState
from ..optimization.isolation import isolate_global_state
from . import masking
from .config import RobustnessConfig
from .plan import AttackPlan
from .records import MAX_EXAMPLES, ImageResult
from .subset_sampler import SubsetSampler
from .target import EvaluationTarget, Measurement, format_key

MAX_EXAMPLE_SIDE = 256
# The first groups try enough images for the black-box check; later ones add to them.
FIRST_SQUARE_TIER_SIZE, MIN_SQUARE_TIER_SIZE = 16, 2


class AttackRunner:
    def __init__(
        self,
        target: EvaluationTarget,
        plan: AttackPlan,
        config: RobustnessConfig,
        sampler: SubsetSampler,
    ) -> None:
        self._target, self._plan, self._config = target, plan, config
        self._probe_ids = sampler.draw_ids(128 if target.has_small_images else 16)
        self._example_count = self._square_count = 0
        self.num_steps = len(plan.balls) * (len(STAGES) + 1) + len(plan.measurements)

    def run_attacks(
        self, batch: AttackBatch, results: Sequence[ImageResult], on_step: Callable[[str], None]
    ) -> None:
        """Fill in `results`, one per image. `on_step` is called before each of `num_steps`."""
        target, plan, raw_batch = self._target, self._plan, batch
        if target.raw_model is not target.model:
            raw_batch = replace(batch, logits=target.raw_model.compute_logits(batch.images))
        states: dict[Ball, AttackState] = {}
        was_tried = {}
        tier_size = max(FIRST_SQUARE_TIER_SIZE - self._square_count, MIN_SQUARE_TIER_SIZE)
        for ball in sorted(plan.balls, key=lambda ball: float(np.mean(ball.eps))):
            states[ball] = state = AttackState(target.surrogate, batch, ball)
            _copy_successes(state, states)
            run_gradient_stages(state, self._config.seed, self._config.bf16, on_step)
            on_step(SQUARE_NAME)
            was_tried[ball] = run_square_stage(state, self._config.seed, tier_size)
        correct, headline_state = {}, states[plan.balls[0]]
        for measurement in plan.measurements:
            on_step(measurement.name)
            inputs = raw_batch if measurement.as_published else batch
            correct[measurement.key] = self._run_measurement(measurement, inputs, states).tolist()
        if plan.paper_setup:
            radii = find_minimal_radius(target.raw_model, raw_batch, target.space).tolist()
            for result, radius in zip(results, radii):
                result.radius = None if math.isnan(radius) else radius
        square_rows = was_tried[plan.balls[0]].nonzero()[:, 0]
        if self._config.checks:
            self._record_symptoms(raw_batch, headline_state, square_rows, results)
        self._square_count += len(square_rows)

        for ball, state in states.items():
            _copy_successes(state, states)  # again, since later attacks may have added successes
            correct[format_key('reliable', ball)] = state.robust_mask.tolist()
        for row, result in enumerate(results):
            result.correct = {key: values[row] for key, values in correct.items()}
            result.fooled_by = {ball.label: state.fooled_by[row] for ball, state in states.items()}
        rows = _find_correct_rows(batch, self._probe_ids)
        for row in rows[~headline_state.robust_mask[rows]][: MAX_EXAMPLES - self._example_count]:
            self._example_count += 1
            results[row].example = _create_example(headline_state, int(row))

    def _run_measurement(
        self, measurement: Measurement, batch: AttackBatch, states: dict[Ball, AttackState]
    ) -> Tensor:
        """Return whether each image is classified correctly after the measurement's attack."""
        model, ball, is_correct = self._target.model, measurement.ball, batch.is_correct
        rows = (is_correct | measurement.on_all_images).nonzero()[:, 0]
        if not len(rows) or (ball and ball.eps == 0):
            return is_correct
        # Each attack starts from the seed, as it would if it ran alone.
        with isolate_global_state(self._config.seed, model.device):
            images = measurement.run(batch[rows])
        if ball and not measurement.as_published:
            images = ball.project(images, batch.images[rows])
        is_fooled = model.predict(images) != batch.labels[rows]
        is_correct[rows] = ~is_fooled
        if ball:
            states[ball].update_adversarials(rows[is_fooled], images[is_fooled], measurement.name)
        return is_correct

    def _record_symptoms(
        self,
        raw_batch: AttackBatch,
        state: AttackState,
        square_rows: Tensor,
        results: Sequence[ImageResult],
    ) -> None:
        def record(rows: Tensor, symptoms: dict[str, Tensor]) -> None:
            for name, values in symptoms.items():
                for row, value in zip(rows.tolist(), values.tolist()):
                    results[row].symptoms[name] = value

        model, seed = self._target.raw_model, self._config.seed
        rows = raw_batch.is_correct.nonzero()[:, 0]
        record(rows, masking.find_output_symptoms(raw_batch.logits[rows]))
        if len(rows := _find_correct_rows(raw_batch, self._probe_ids)):
            record(rows, masking.find_attack_symptoms(model, raw_batch[rows], state, rows, seed))
        record(square_rows, {'square': ~state.robust_mask[square_rows]})


def _find_correct_rows(batch: AttackBatch, sample_ids: list[int]) -> Tensor:
    """Return the rows of the correctly classified images that have one of the `sample_ids`."""
    is_selected = torch.isin(batch.sample_ids, batch.sample_ids.new_tensor(sample_ids))
    return (is_selected & batch.is_correct).nonzero()[:, 0]


def _copy_successes(state: AttackState, states: dict[Ball, AttackState]) -> None:
    for source in states.values():
        if source is not state and state.ball.contains(source.ball):
            state.copy_successes(source)


def _encode_png(image: Tensor) -> str:
    pixels = (image[: 3 if len(image) == 3 else 1] * 255).round().byte().cpu()
    pil_image, buffer = to_pil_image(pixels), io.BytesIO()
    pil_image.thumbnail((MAX_EXAMPLE_SIDE, MAX_EXAMPLE_SIDE))
    pil_image.save(buffer, 'PNG')
    return base64.b64encode(buffer.getvalue()).decode()


def _create_example(state: AttackState, row: int) -> dict:
    """Return `ImageResult.example`. The perturbation is scaled to the full range, around gray."""
    clean, attacked = state.batch.images[row], state.adversarial[row]
    change = 0.5 + (attacked - clean) / (2 * (attacked - clean).abs().max().clamp_min(1e-12))
    images = {'clean': clean, 'attacked': attacked, 'change': change}
    prediction = int(state.model.predict(attacked[None]))
    return {name: _encode_png(image) for name, image in images.items()} | {'prediction': prediction}
