"""Fits linear classifiers without each fold in turn, and blends them on the held-out images."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...datasets.groups import balance_classes, compute_group_weights
from ...models.calibration import LABEL_NOISE, fit_temperature
from ...proportions import compute_effective_count
from .image_table import GIVEN_FOLD, ImageTable
from .label_noise import infer_true_classes
from .linear_fits import LinearMap, fit_discriminant, fit_probe

MODEL_COUNT = GIVEN_FOLD + 1  # model i holds out fold i, so the last has all training images
BLEND_PRIOR = 0.5  # pulls the log-weights together, unless many images speak against it
MAX_BLEND_IMAGES = 8192


class CrossValidation:
    """The candidate classifiers of one run, with their logits for the images that they held out.

    It starts with 'high', discriminant analysis of the embeddings, and 'probe', logistic regression
    on their first `probe_width` entries.

    Attributes:
        is_held_out: Whether an image's logits come from a model that had its class, but not it.
        train_weights: (models, N). Classes count equally, as do the scenes within a class. A label
            counts as far as it is probably right.
        score_weights: (N,), for scoring. Each scene counts once. Only contradicting labels within a
            scene lose weight, since leaving out the model's own errors would flatter it.
        logits: Each candidate's calibrated, held-out logits (N, K), and after `blend` 'model'.
        blend_weights: Each candidate's fraction of the blend.
    """

    def __init__(self, table: ImageTable, embeddings: Tensor, probe_width: int) -> None:
        self.table, self.embeddings, self.probe_width = table, embeddings, probe_width
        self.logits: dict[str, Tensor] = {}
        self.blend_weights: dict[str, float] = {}
        self._maps: dict[str, list[LinearMap]] = {}
        self._labels = torch.from_numpy(table.labels)
        is_training = (table.folds != np.arange(MODEL_COUNT)[:, None]) & (table.folds != GIVEN_FOLD)
        # With one group only, its fold leaves nothing to fit, and none of its images is scored.
        has_class = [np.isin(table.labels, table.labels[mask]) for mask in is_training]
        self.is_held_out = np.choose(table.folds, has_class) & table.is_unseen
        self._is_training = np.where(is_training.any(1)[:, None], is_training, is_training[-1])

        self.score_weights = compute_group_weights(table.scenes)
        self._set_train_weights(self.score_weights)
        self.add_candidate('high', lambda _: embeddings)
        self._discount_wrong_labels()
        self.add_candidate('high', lambda _: embeddings)
        self.add_candidate('probe', lambda _: embeddings[:, :probe_width], fit_probe)

    @property
    def selection_weights(self) -> np.ndarray:
        """The weights (N,) by which settings are chosen: 0 for the data's own validation split."""
        is_used = self.is_held_out & (self.table.folds != GIVEN_FOLD)
        return balance_classes(self.score_weights * is_used, self.table.labels)

    def _set_train_weights(self, weights: np.ndarray) -> None:
        rows = [balance_classes(weights * mask, self.table.labels) for mask in self._is_training]
        self.train_weights = torch.from_numpy(np.stack(rows)).float()

    def infer_true_classes(self, candidate: str) -> Tensor:
        """Return each image's posterior (N, K) over its true class, by a candidate's logits."""
        logits = self.logits[candidate] * torch.from_numpy(self.is_held_out)[:, None]
        return infer_true_classes(logits, self._labels, torch.from_numpy(self.table.scenes))

    def _discount_wrong_labels(self) -> None:
        posteriors = self.infer_true_classes('high').gather(1, self._labels[:, None])
        credibility = posteriors[:, 0].double().numpy().clip(1e-6)
        totals = np.bincount(self.table.scenes, credibility)[self.table.scenes]
        self.score_weights = credibility / totals
        self._set_train_weights(credibility / totals.clip(1))

    def add_candidate(
        self,
        name: str,
        get_features: Callable[[int], Tensor],
        fit: Callable[..., LinearMap] = fit_discriminant,
        first_column: int = 0,
    ) -> None:
        """Fit each model on the columns of `get_features(model_index)` from `first_column` on."""
        logits, maps = torch.zeros(len(self._labels), len(self.table.classes)), []
        for index, weights in enumerate(self.train_weights):
            features, rows = get_features(index), weights > 0
            selected = features[rows, first_column:], self._labels[rows], weights[rows]
            maps.append(fit(*selected, logits.shape[1]).pad_inputs(first_column, 0))
            is_in_fold = torch.from_numpy(self.table.folds == index)
            logits[is_in_fold] = maps[-1].compute_logits(features[is_in_fold])
        self._store_calibrated(name, logits, maps)

    def _store_calibrated(self, name: str, logits: Tensor, maps: list[LinearMap]) -> None:
        weights = self.selection_weights
        if weights.any():
            temperature = fit_temperature(logits, self.table.labels, weights)
        else:  # nothing supports a confident score
            temperature = max(float(logits.std()), 1.0)
        self.logits[name] = logits / temperature
        self._maps[name] = [LinearMap(w / temperature, b / temperature) for w, b in maps]

    @torch.enable_grad()
    def _fit_blend_weights(self) -> Tensor:
        """Maximize the held-out likelihood of a convex combination, at a free temperature."""
        weights = torch.from_numpy(self.selection_weights).float()
        # To Kish's effective count, so that a few images of rare classes do not outweigh the prior.
        weights *= compute_effective_count(weights.numpy()) / weights.sum().clamp_min(1e-12)
        rows = weights.nonzero()[:: len(weights) // MAX_BLEND_IMAGES + 1, 0]
        candidates = torch.stack([logits[rows] for logits in self.logits.values()], -1)
        log_weights = torch.zeros(len(self.logits), requires_grad=True)
        log_scale = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.LBFGS([log_weights, log_scale], line_search_fn='strong_wolfe')

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            scores = (candidates @ log_weights.softmax(0) * log_scale.exp()).softmax(1)
            label_scores = scores.gather(1, self._labels[rows, None])[:, 0]
            likelihoods = (1 - LABEL_NOISE) * label_scores + LABEL_NOISE / scores.shape[1]
            prior = BLEND_PRIOR * (log_weights.square().sum() + log_scale.square())
            loss = (prior - weights[rows] @ likelihoods.log()) / max(len(rows), 1)
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
        return log_weights.detach().softmax(0)

    def blend(self) -> list[LinearMap]:
        """Blend all candidates, and return each model as one map of the longest feature vector."""
        self.blend_weights = dict(zip(self.logits, self._fit_blend_weights().tolist()))
        width = max(maps[0].weight.shape[1] for maps in self._maps.values())
        logits = torch.zeros_like(self.logits['high'])
        zeros = torch.zeros(logits.shape[1], width)
        blended = [LinearMap(zeros.clone(), zeros[:, 0].clone()) for _ in range(MODEL_COUNT)]
        for name, fraction in self.blend_weights.items():
            logits += fraction * self.logits[name]
            for total, part in zip(blended, self._maps[name]):
                total.weight[:, : part.weight.shape[1]] += fraction * part.weight
                total.bias.add_(fraction * part.bias)
        self._store_calibrated('model', logits, blended)
        return self._maps['model']
