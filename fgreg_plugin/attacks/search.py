"""The per-image state of the search for adversarial examples within one ball."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .ball import Ball, create_image_generator
from .losses import compute_logit_scale, compute_margins
from .surrogate import SurrogateModel

DEVICE_SYNC_INTERVAL = 10


def select_images(mask: Tensor, images: Tensor, others: Tensor) -> Tensor:
    return torch.where(mask.view(-1, 1, 1, 1), images, others)


@dataclass(frozen=True)
class AttackBatch:
    """Images with their labels, their clean logits, and the IDs that seed their random draws."""

    images: Tensor
    labels: Tensor
    logits: Tensor
    sample_ids: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(values[index] for values in vars(self).values()))

    @property
    def is_correct(self) -> Tensor:
        return self.logits.argmax(1) == self.labels

    def create_generators(self, *keys: int) -> list[torch.Generator]:
        return [create_image_generator(sample_id, *keys) for sample_id in self.sample_ids.tolist()]


class AttackState:
    """The worst case per image. Every success is verified by `update_adversarials`.

    Attributes:
        adversarial: The image that fooled the model, or else the clean one.
        fooled_by: The name of the attack that found it, 'clean' if none was needed, or None.
        robust_mask: Whether each image is classified correctly under every attack so far.
        best_margins: (images, classes): the highest z_k - z_y reached, divided by `scale`.
        sync_interval: The steps between an attack's reads from the device.
    """

    def __init__(self, surrogate: SurrogateModel, batch: AttackBatch, ball: Ball) -> None:
        self.surrogate, self.batch, self.ball = surrogate, batch, ball
        self.model, logits = surrogate.frozen_model, surrogate.convert_to_logits(batch.logits)
        self.sync_interval = 1 if logits.is_cpu else DEVICE_SYNC_INTERVAL
        self.adversarial, self.robust_mask = batch.images.clone(), batch.is_correct
        self.fooled_by = [None if robust else 'clean' for robust in self.robust_mask.tolist()]
        self.scale = compute_logit_scale(logits)
        self.clean_margins = compute_margins(logits / self.scale, batch.labels)
        self.best_margins = self.clean_margins.clone()

    def get_robust_indices(self) -> Tensor:
        return self.robust_mask.nonzero()[:, 0]

    def update_adversarials(self, indices: Tensor, candidates: Tensor, attack_name: str) -> None:
        """Accept the candidates that, projected onto the ball, fool the reference model."""
        if self.ball.eps == 0 or not len(indices):
            return
        candidates = self.ball.project(candidates, self.batch.images[indices])
        is_fooled = self.model.predict(candidates.nan_to_num(0.0)) != self.batch.labels[indices]
        is_fooled &= self.robust_mask[indices] & candidates.flatten(1).isfinite().all(1)
        for row, index in enumerate(torch.where(is_fooled, indices, -1).tolist()):
            if index >= 0:
                self.adversarial[index], self.fooled_by[index] = candidates[row], attack_name
                self.robust_mask[index].fill_(False)

    def copy_successes(self, source: Self, source_rows: Tensor | slice = slice(None)) -> None:
        """Copy the successes in a smaller ball's `source`, whose `source_rows` are these images."""
        rows = torch.arange(len(source.batch), device=self.scale.device)
        for index, row in enumerate(rows[source_rows].tolist()):
            if self.fooled_by[index] is None and source.fooled_by[row] is not None:
                self.adversarial[index] = source.adversarial[row]
                self.fooled_by[index] = source.fooled_by[row]
        self.robust_mask &= source.robust_mask[source_rows]
