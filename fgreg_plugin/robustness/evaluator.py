"""The robustness evaluation behind the metric, the command and `evaluate_robustness`."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.logging import print_log
from torch import Tensor, nn
from tqdm import tqdm

from ..attacks.cascade import SQUARE_QUERIES, STAGES
from ..attacks.search import AttackBatch
from ..errors import UsageError, check_finite
from ..optimization.frozen_model import backpropagate, get_model_device
from ..optimization.isolation import isolate_global_state, retain_freed_memory
from ..optimization.out_of_memory import retry_with_smaller_batches
from ..proportions import compute_wilson_interval
from .attack_runner import AttackRunner
from .config import RobustnessConfig
from .masking import format_verdict, run_masking_checks
from .plan import create_plan
from .records import AccuracyResult, ImageResult, MinimalRadius, RobustnessReport, serialize_fields
from .result_cache import ResultCache, compute_fingerprint, compute_image_digest, compute_signature
from .subset_sampler import SubsetSampler
from .target import EvaluationTarget, format_key

# Images are attacked and cached in groups: enough batches to fill those of the later stages,
# and fewer batches the more passes each image needs.
MIN_GROUP_BATCHES, MAX_GROUP_BATCHES, GROUP_PASSES = 2, 8, 2400
WARNING_SECONDS = 1800
CONFIG_KEYS = 'eps norm protocol attacks checks max_images batch_size seed bf16 paper_setup'
STAGE_KEYS = 'name loss steps targets within temperature step_size'


class RobustnessEvaluator:
    """Receives images batch by batch, and attacks them in groups of bounded size.

    Args:
        model: A module from images in [0, 1] to logits. It is copied, never modified.
        example: A few images.
        total: The number of images in the dataset, if it is known.
        source: A model to transfer attacks from.
        normalization: The model's (means, stds) on the [0, 1] scale, for the paper's protocol.
        resume_dir: The directory of the per-image result cache.
        shard_count: The number of evaluators that share the dataset.
        data_settings: Dataset options that affect the accuracies, for the report.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        config: RobustnessConfig,
        *,
        total: int | None,
        source: nn.Module | None = None,
        normalization: tuple | None = None,
        resume_dir: str | Path | None = None,
        shard_count: int = 1,
        data_settings: dict | None = None,
    ) -> None:
        self._config, self._device = config, get_model_device(model, example.device)
        self._sampler = SubsetSampler(total, config.max_images, config.seed)
        shard_size = self._sampler.count and self._sampler.count / shard_count
        with isolate_global_state(config.seed, self._device):
            example = example[:4].to(self._device, copy=True)
            target = EvaluationTarget(model, example, config.batch_size, source, normalization)
            self._target, self._plan = target, (plan := create_plan(target, config))
            self._retry_if_out_of_memory(lambda: self._warn_if_slow(example, shard_size or 1000))
        batch_count = max(int(GROUP_PASSES / sum(plan.passes.values())), MIN_GROUP_BATCHES)
        self._group_batch_count = min(batch_count, MAX_GROUP_BATCHES)
        self._runner = AttackRunner(target, plan, config, self._sampler)
        self._settings = serialize_fields(config, CONFIG_KEYS) | {
            'eps': [ball.eps for ball in plan.balls],
            'paper_setup': plan.paper_setup,
            'batch_size': None,  # set in the report, since it does not invalidate cached results
            'images_in_data': total,
            'image_shape': target.shape,
            'normalization': serialize_fields(target.space, 'mean std'),
            'cascade': [serialize_fields(x, STAGE_KEYS) for x in STAGES],
            'square_queries': SQUARE_QUERIES,
            'adaptations': target.surrogate.adaptations,
            'measurements': {x.key: x.options for x in plan.measurements},
            **({'data': data_settings} if data_settings else {}),
        }
        self._cache = None
        if resume_dir is not None:
            models = [x.reference for x in (target.model, target.source_model) if x]
            self._settings['fingerprint'] = fingerprint = compute_fingerprint(
                self._settings, models
            )
            with isolate_global_state(config.seed, self._device):
                signature = compute_signature(models, target.shape, self._device)
            self._cache = ResultCache(Path(resume_dir), fingerprint, signature)
        self._queue: list[tuple[Tensor, int, ImageResult]] = []  # with the image's sample ID
        self._results: list[ImageResult] = []
        self._progress = _ProgressBar(shard_size)

    def _retry_if_out_of_memory[T](self, function: Callable[[], T]) -> T:
        def set_batch_size(batch_size: int) -> None:
            self._target.set_batch_size(batch_size)
            print_log(f'Out of memory; retrying with {batch_size=}.', 'current', logging.WARNING)

        return retry_with_smaller_batches(function, self._target.model.batch_size, set_batch_size)

    def _warn_if_slow(self, example: Tensor, image_count: float) -> None:
        images = example[:1].expand(self._target.model.batch_size, -1, -1, -1)
        for _ in range(1 if images.is_cpu else 2):  # an accelerator's first pass loads its kernels
            start = time.perf_counter()
            backpropagate(self._target.model.optimized, images, lambda z: z[:, 0])[2].cpu()
            pass_seconds = (time.perf_counter() - start) / len(images)
        for name, pass_count in self._plan.passes.items():
            seconds = pass_seconds * pass_count * image_count
            if seconds > WARNING_SECONDS and is_main_process():
                message = (
                    f'{name} could take {seconds / 3600:.1f} hours for {image_count:.0f} images, '
                    'if all are robust. Set max_images (--max-images) to evaluate fewer.'
                )
                print_log(message, 'current', logging.WARNING)

    def add_image(self, image: Tensor, label: int, index: int, path: str | None = None) -> None:
        """Queue an image. `index` is its index in the whole dataset, and must increase."""
        if (sample_id := self._sampler.get_sample_id(index)) is None:
            return
        if not 0 <= label < (num_classes := self._target.model.num_classes):
            raise UsageError(f'Image {index} has label {label}; expected 0 to {num_classes - 1}.')
        if self._queue and image.shape != self._queue[0][0].shape:
            self._attack_queue()
        digest = compute_image_digest(image, label) if self._cache else ''
        self._queue.append((image.clone(), sample_id, ImageResult(index, path, label, digest)))
        if len(self._queue) >= self._group_batch_count * self._target.model.batch_size:
            self._attack_queue()

    def _attack_queue(self) -> None:
        (queued_images, sample_ids, results), self._queue = zip(*self._queue), []
        with isolate_global_state(self._config.seed, self._device), retain_freed_memory():
            images = torch.stack(queued_images).to(self._device)
            logits = self._retry_if_out_of_memory(lambda: self._target.model.compute_logits(images))
            check_finite(logits)
            labels = torch.tensor([result.label for result in results], device=self._device)
            batch, rows = AttackBatch(images, labels, logits, labels.new_tensor(sample_ids)), []
            for row, top in enumerate(zip(*(values.tolist() for values in logits.max(1)))):
                results[row].top_logit, results[row].prediction = top
                if self._cache and (cached := self._cache.get_result(results[row])):
                    self._results.append(cached)
                else:
                    rows.append(row)
            self._progress.start_step('resumed', len(results) - len(rows))
            if not (new_results := [results[row] for row in rows]):
                return
            batch, step_size = batch[labels.new_tensor(rows)], len(rows) / self._runner.num_steps
            on_step = partial(self._progress.start_step, image_count=step_size)
            self._retry_if_out_of_memory(
                lambda: self._runner.run_attacks(batch, new_results, on_step)
            )
        self._results += new_results
        if self._cache:
            self._cache.append_results(new_results)

    def collect_results(self) -> list[ImageResult]:
        """Attack the images that are still queued, and return this shard's results."""
        if self._queue:
            self._attack_queue()
        self._progress.close()
        return self._results

    def create_report(self, results: Sequence[ImageResult]) -> RobustnessReport:
        """Summarize the results of all shards."""
        results, plan = sorted(results, key=lambda result: result.index), self._plan

        def summarize(name: str, protocol: str, **fields: Any) -> AccuracyResult:
            key = format_key(name, fields.get('ball'))
            count = sum(result.is_correct(key) for result in results)
            low, high = (100 * compute_wilson_interval(count / len(results), len(results))).tolist()
            accuracy = 100 * count / len(results)
            return AccuracyResult(key, name, protocol, accuracy, (low, high), **fields)

        reliable = {ball: summarize('reliable', 'reliable', ball=ball) for ball in plan.balls}
        accuracies = [summarize('clean', 'clean'), *reliable.values()]
        for x in plan.measurements:
            fields = dict(ball=x.ball, note=x.note, options=x.options)
            bound = reliable[x.ball].accuracy if x.ball else None
            accuracies.append(summarize(x.name, x.protocol, reliable_accuracy=bound, **fields))
        checks = run_masking_checks(results, plan.balls[0])
        return RobustnessReport(
            clean_accuracy=accuracies[0].accuracy,
            robust_accuracy=accuracies[1].accuracy,
            ball=plan.balls[0],
            num_images=len(results),
            verdict=format_verdict(checks, self._config.checks),
            figures=accuracies,
            checks=checks,
            rho_adv=self._summarize_radii(results) if plan.paper_setup else None,
            settings=self._settings
            | {'batch_size': self._target.model.batch_size, 'device': self._device.type},
            images=results,
        )

    def _summarize_radii(self, results: Sequence[ImageResult]) -> MinimalRadius:
        radii, space = [x.radius for x in results if x.radius is not None], self._target.space
        return MinimalRadius(
            mean=fmean(radii) if radii else None,
            mean_in_pixels=fmean(radii) * fmean(space.std) if radii else None,
            units='pixels' if space.is_pixels else 'z-scores',
            never_changed=len(results) - len(radii),
        )


class _ProgressBar(tqdm):
    """Counts images on a terminal, with an equal fraction for each step of the plan."""

    def __init__(self, image_count: float | None) -> None:
        with_total = '{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}'
        super().__init__(
            desc='Attacking',
            total=image_count,
            bar_format=with_total if image_count else '{desc}: {n:.0f} images, {elapsed}{postfix}',
            disable=None if is_main_process() else True,
            leave=False,
            smoothing=0,
        )
        self._step_size = 0.0

    def start_step(self, name: str, image_count: float) -> None:
        """Count the previous step as complete, and start one that is worth `image_count`."""
        completed, self._step_size = self._step_size, image_count
        self.update(min(completed, self.total - self.n) if self.total else completed)
        self.set_postfix_str(name)
