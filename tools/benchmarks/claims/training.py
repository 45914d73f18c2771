"""Trains a classifier on tensors in memory, and records its learning curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgreg_plugin import connect_acad
from fgreg_plugin.engine.fast.cpu_kernels import replace_convolutions
from fgreg_plugin.engine.fast.step import BatchLabels
from fgreg_plugin.models.heads import PredictionHead

CURVE_POINT_COUNT = 5
EVALUATION_BATCH_SIZE = 100


class Split(NamedTuple):
    """Labelled samples. `inputs` is a tensor of images, or the cached stages of a backbone."""

    inputs: Tensor | Sequence[Tensor]
    labels: Tensor

    def select_samples(self, indices: Tensor | slice) -> 'Split':
        if isinstance(self.inputs, Tensor):
            return Split(self.inputs[indices], self.labels[indices])
        return Split(tuple(stage[indices] for stage in self.inputs), self.labels[indices])


@torch.no_grad()
def measure_accuracies(model: Any, split: Split) -> dict[str, float]:
    """Return the accuracy in percent of the prediction ('top1') and of each SPS branch."""
    model.eval()
    matches: dict[str, list[Tensor]] = {}
    for start in range(0, len(split.labels), EVALUATION_BATCH_SIZE):
        inputs, labels = split.select_samples(slice(start, start + EVALUATION_BATCH_SIZE))
        features, head = model.extract_feat(inputs), model.head
        has_branches = isinstance(head, PredictionHead)
        top1, branches = head.prediction_logits(features) if has_branches else (head(features), {})
        for name, logits in {'top1': top1, **branches}.items():
            matches.setdefault(name, []).append(logits.argmax(1) == labels)
    return {name: 100 * torch.cat(parts).double().mean().item() for name, parts in matches.items()}


def train_classifier(
    model: Any,
    train: Split,
    held_out: Split,
    *,
    epochs: int,
    batch_size: int,
    mid_lr: float | None = None,
    **sgd_options: Any,
) -> list[dict[str, float]]:
    """Train with SGD on a cosine schedule. Return the losses and accuracies at equal intervals.

    `held_out` is only measured: it affects neither the weights nor when training stops. `mid_lr`
    is the rate of SPS's mid branch for the mean of its loss terms, so that three swaps and the
    M-baseline's single term take equally large steps.
    """
    mid = [value for name, value in model.named_parameters() if mid_lr and '.mid.' in name]
    groups = [{'params': [value for value in model.parameters() if value not in set(mid)]}]
    groups += [{'params': mid, 'lr': mid_lr / model.head.classifier.repeats}] if mid else []
    optimizer = torch.optim.SGD(groups, fused=True, **sgd_options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    connect_acad(model, optimizer)
    recorded_epochs = {epochs * (n + 1) // CURVE_POINT_COUNT for n in range(CURVE_POINT_COUNT)}
    curve = []
    with replace_convolutions(model):
        for epoch in range(1, epochs + 1):
            model.train()
            epoch_losses = []
            for indices in torch.randperm(len(train.labels)).split(batch_size):
                inputs, labels = train.select_samples(indices)
                losses = model.loss(inputs, [BatchLabels(labels)])
                optimizer.zero_grad()
                sum(losses.values()).backward()
                optimizer.step()
                epoch_losses.append(torch.stack(list(losses.values())).detach())
            scheduler.step()
            if epoch in recorded_epochs:
                mean_losses = dict(zip(losses, torch.stack(epoch_losses).mean(0).tolist()))
                curve.append({'epoch': epoch} | mean_losses | measure_accuracies(model, held_out))
    return curve
