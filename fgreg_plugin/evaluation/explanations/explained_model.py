"""Explanations of a trained model on image files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple
from unicodedata import normalize

import cv2
import numpy as np
import torch
from mmengine.device import get_device
from torch import Tensor

from ...attacks.ball import Ball
from ...attacks.losses import log_odds
from ...attacks.pgd import compute_gradient
from ...datasets import read_image
from ...errors import UsageError
from ...explain import Explainer, Explanation
from ...explain.saliency import fit_input_to_image_transform
from ...inference import TrainedModel


class AttackedExplanation(NamedTuple):
    """The input (C, H, W) after FGSM, and the same class's explanation on it (ACAD's Fig. 1)."""

    ball: Ball
    image: Tensor
    explanation: Explanation


class ExplainedModel:
    """A trained model with its explainer. `name` identifies it in reports."""

    def __init__(self, name: str, model: TrainedModel, layer: str | None = None) -> None:
        self.name, self.model = name, model
        example = torch.rand(1, *model.input_shape, generator=torch.Generator().manual_seed(0))
        self.explainer = Explainer(model.to(get_device()), example, layer=layer)
        # (height, width) -> the affine map from the model's input to an image of that size
        self.get_transform = lru_cache(64)(partial(fit_input_to_image_transform, self._resize_gray))

    def _resize_gray(self, gray: np.ndarray) -> np.ndarray:
        return self.model.preprocessing.preprocess_decoded(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR))[
            0
        ].numpy()

    def find_label(self, name_or_index: str | int) -> int:
        """Return the label of a class name in any Unicode normal form, or else of an index."""
        classes, text = self.model.classes, str(name_or_index)
        if isinstance(name_or_index, str):
            if text in classes:  # two classes may differ only in their normal form
                return classes.index(text)
            for label, name in enumerate(classes):
                if normalize('NFC', name) == normalize('NFC', text):
                    return label
        if text.isdecimal() and int(text) < len(classes):
            return int(text)
        raise UsageError(
            f'{self.name} has no class {name_or_index!r}. Give a name, such as {classes[0]!r}, '
            f'or an index below {len(classes)}.'
        )

    def make_batch(self, pixels: Tensor) -> Tensor:
        """Convert the preprocessing's output to a batch of one on the model's device."""
        return self.model.convert_pipeline_output(
            pixels[None].to(self.explainer.frozen_model.device)
        )

    def attack(self, images: Tensor, clean: Explanation, ball: Ball) -> AttackedExplanation:
        # Log-odds has the direction of cross-entropy, whose gradient underflows when confident.
        labels = clean.logits.argmax(1)
        gradient = compute_gradient(self.explainer.frozen_model, images, labels, log_odds)
        attacked = ball.step(images, gradient, 1.0, images)
        return AttackedExplanation(ball, attacked[0], self.explainer(attacked, clean.classes))


class ModelExplanation(NamedTuple):
    """One model's explanation of one image."""

    explained_model: ExplainedModel
    input_to_image_transform: np.ndarray
    explanation: Explanation
    attacked: AttackedExplanation | None


class ExplainedFile(NamedTuple):
    """Each model's explanation of an RGB image, or the `error` that prevented them."""

    path: str
    image: np.ndarray | None = None
    explanations: Sequence[ModelExplanation] = ()
    error: str | None = None


def explain_files(
    labels: dict[ExplainedModel, int | None], paths: Iterable[str], ball: Ball | None
) -> Iterator[ExplainedFile]:
    """Explain one file at a time. `labels` maps each model to a class, or None for its top one."""
    # The image is shown as the first model's loader reads it, but at its full size.
    loader = next(iter(labels)).model.preprocessing.pipeline[0] | {'min_side': None}
    for path in paths:
        try:
            image, results = read_image(path, loader), []
            for explained, label in labels.items():
                images = explained.make_batch(explained.model.preprocessing(path))
                explanation = explained.explainer(images, label)
                attacked = explained.attack(images, explanation, ball) if ball else None
                transform = explained.get_transform(*image.shape[:2])
                results.append(ModelExplanation(explained, transform, explanation, attacked))
        except UsageError as error:
            yield ExplainedFile(path, error=str(error))
        else:
            yield ExplainedFile(path, image, results)
