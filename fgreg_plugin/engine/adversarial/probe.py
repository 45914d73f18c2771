"""The probe: a multi-step attack on held-out training images, after each epoch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine import dist
from mmengine.dataset import BaseDataset, Compose
from mmpretrain.registry import DATASETS

from ...attacks.ball import Ball
from ...attacks.losses import log_odds
from ...attacks.pgd import run_pgd
from ...attacks.search import AttackBatch
from ...errors import UsageError
from ...models import PixelModel
from ...optimization.frozen_model import FrozenModel
from ...optimization.isolation import isolate_global_state

DEFAULT_FRACTION, DEFAULT_MAX_COUNT = 0.1, 500
RESAMPLING_WRAPPERS = ('RepeatDataset', 'ClassBalancedDataset')
ATTACKS: tuple[dict, ...] = (dict(steps=1, step_size=1.0, seed=None), dict(steps=10, seed=0))
OVERFITTING_FRACTION, OVERFITTING_MIN_COUNT = 0.2, 5


def select_held_out(labels: Sequence[int], count: int | None) -> list[int]:
    """Return deterministic indices, stratified by class. Each class keeps a training image."""
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(np.asarray(labels)[shuffled], kind='stable')]
    candidates = np.delete(by_class, np.unique(np.asarray(labels)[by_class], return_index=True)[1])
    if count is None:
        count = min(max(round(DEFAULT_FRACTION * len(labels)), 1), DEFAULT_MAX_COUNT)
    if count > len(candidates):
        raise UsageError(
            f'The probe needs {count} of the {len(labels)} training images, but only '
            f'{len(candidates)} can be held out. Lower default_hooks.adversarial.held_out; '
            '0 disables the probe.'
        )
    positions = (np.arange(count) + 0.5) * len(candidates) / count
    return sorted(candidates[positions.astype(int)].tolist())


def split_dataset(cfg: dict, count: int | None, pipeline: list | None) -> tuple[Any, BaseDataset]:
    """Return the training part of a dataset config, and the held-out part with `pipeline`."""
    if str(cfg['type']).endswith(RESAMPLING_WRAPPERS):
        training, held = split_dataset(cfg['dataset'], count, pipeline)
        return {**cfg, 'dataset': training}, held
    dataset = DATASETS.build(cfg)
    if not hasattr(dataset, 'get_gt_labels'):
        raise UsageError(
            f'The probe cannot hold images out of a {type(dataset).__name__}. Turn it off with '
            'default_hooks.adversarial.held_out=0.'
        )
    indices = select_held_out(dataset.get_gt_labels(), count)
    held = dataset.get_subset(indices)
    if pipeline is not None:
        held.pipeline = Compose(pipeline)
    dataset.get_subset_(np.delete(np.arange(len(dataset)), indices).tolist())
    return dataset, held


class ProbeResult(NamedTuple):
    """The number of images, and of those that remain correct under each stronger attack."""

    image_count: int
    clean_count: int
    fgsm_count: int
    pgd_count: int

    @property
    def percentages(self) -> dict[str, float]:
        return {name: 100 * n / self[0] for name, n in zip(('clean', 'fgsm', 'pgd'), self[1:])}

    @property
    def shows_catastrophic_overfitting(self) -> bool:
        """Whether the model is robust to one step, but not to several."""
        threshold = max(OVERFITTING_FRACTION * self.image_count, OVERFITTING_MIN_COUNT)
        return self.fgsm_count - self.pgd_count >= threshold


def run_probe(
    classifier: Any, dataset: Any, eps: float, batch_size: int, *, bf16: bool = False
) -> ProbeResult:
    """Attack `dataset`, without changing the weights or the RNG state. Every rank must call this.

    With `bf16` the attacks run in bf16, and each result is still decided in fp32.
    """
    pixel_model, device = PixelModel(classifier), classifier.data_preprocessor.device
    counts = torch.zeros(1 + len(ATTACKS), dtype=torch.long, device=device)
    shard = torch.arange(len(dataset))[dist.get_rank() :: dist.get_world_size()]
    with isolate_global_state(0, device):
        model = _freeze_rank_0_model(pixel_model, dataset, batch_size)
        for indices in filter(len, shard.split(batch_size)):
            items = [dataset[index] for index in indices.tolist()]
            images = pixel_model.convert_pipeline_output(
                torch.stack([x['inputs'] for x in items]).to(device)
            )
            labels = torch.cat([x['data_samples'].gt_label for x in items]).to(device)
            batch = AttackBatch(images, labels, model.compute_logits(images), indices.to(device))
            counts[0] += len(batch := batch[batch.is_correct])
            for position, options in enumerate(ATTACKS, 1):
                if len(batch):
                    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                        attacked = run_pgd(model, batch, Ball(eps), loss=log_odds, **options)
                    batch = batch[model.predict(attacked) == batch.labels]
                    counts[position] += len(batch)
    dist.all_reduce(counts)
    return ProbeResult(len(dataset), *counts.tolist())


def _freeze_rank_0_model(model: PixelModel, dataset: Any, batch_size: int) -> FrozenModel:
    """Freeze `model` with rank 0's batch-norm statistics, which are those that get saved."""
    backups = [(buffer, buffer.clone()) for buffer in model.buffers() if dist.is_distributed()]
    for buffer, _ in backups:
        dist.broadcast(buffer)
    frozen_model = FrozenModel(
        model, model.convert_pipeline_output(dataset[0]['inputs'][None]), batch_size
    )
    for buffer, backup in backups:
        buffer.copy_(backup)
    return frozen_model
