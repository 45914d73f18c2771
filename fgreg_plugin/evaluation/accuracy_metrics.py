"""Metrics on clean images. Each stores one result per image, so DDP's padding is truncated."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from ..errors import ConfigError


@METRICS.register_module()
class CrossEntropyMetric(BaseMetric):
    """Mean cross-entropy of the predicted scores: a validation loss independent of the head."""

    default_prefix = 'loss'

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        scores = torch.cat([sample['pred_score'][sample['gt_label']] for sample in data_samples])
        self.results += (-scores.float().clamp_min(torch.finfo().tiny).log()).tolist()

    def compute_metrics(self, results: list[float]) -> dict[str, float]:
        return {'cross_entropy': fmean(results)}


@METRICS.register_module()
class BranchAccuracy(BaseMetric):
    """Top-1 accuracy of each of `SPSMidLevelHead`'s branches, and of their fusion."""

    default_prefix = 'accuracy'

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'branch_labels' not in sample:
                raise ConfigError('BranchAccuracy needs SPSMidLevelHead. Remove the metric.')
            label, predictions = int(sample['gt_label']), sample['branch_labels']
            self.results.append({name: top == label for name, top in predictions.items()})

    def compute_metrics(self, results: list[dict[str, bool]]) -> dict[str, float]:
        return {name: 100 * fmean(result[name] for result in results) for name in results[0]}
