"""Applies a model's calibration: the OOD score, the status and the nearest training images.

It imports only NumPy, so that prediction can start without torch. The fitting is in
`fgreg_plugin.models.calibration`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import CheckpointError, UsageError

FORMAT_VERSION = 1
DEFAULT_PRECISION = 0.95
CONFIDENT, UNCERTAIN, UNKNOWN = STATUSES = ('confident', 'uncertain', 'unknown')
QUERY_BATCH_SIZE = 256  # bounds the matrix of similarities
RADIUS_EXPONENT = 2 / 3
MAX_ERROR_RATIO = 4  # of one confident answer's probability of error to the allowed mean
EPSILON = 1e-12


def check_precision(precision: float) -> None:
    """Raise unless `precision` is a fraction."""
    if not 0 < precision < 1:
        raise UsageError(f'`precision` must be above 0 and below 1, such as 0.95, got {precision}.')


@dataclass(frozen=True, eq=False)
class EmbeddingIndex:
    """Reference images, in the space where the within-class covariance is the identity.

    The covariance is diagonal in `basis` and isotropic outside it, as in probabilistic PCA.

    Attributes:
        channels: The indices of the embedding's channels that are used, of shape (n,).
        mean: Subtracted from those channels, of shape (n,).
        std: Divides the result, of shape (n,).
        basis: Orthonormal columns, of shape (n, r).
        basis_std: The within-class standard deviation along each column, of shape (r,).
        residual_std: The same in every direction outside the basis.
        references: The reference images' whitened directions, int8 of shape (M, r).
        reference_norms: Their whitened norms, of shape (M,).
    """

    channels: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    basis: np.ndarray
    basis_std: np.ndarray
    residual_std: float
    references: np.ndarray
    reference_norms: np.ndarray

    @cached_property
    def _directions(self) -> np.ndarray:
        references = self.references.astype(np.float32)
        return references / (np.linalg.norm(references, axis=1, keepdims=True) + EPSILON)

    def _compare(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared whitened norms (B,), and the projections on the references (B, M)."""
        standardized = (embeddings[:, self.channels].astype(np.float32) - self.mean) / self.std
        coordinates = standardized @ self.basis
        whitened = coordinates / self.basis_std
        # Without the residual, an image from another domain can project close to a reference.
        residual = (standardized - coordinates @ self.basis.T) / self.residual_std
        squared_norms = np.square(whitened).sum(1) + np.square(residual).sum(1)
        return squared_norms, whitened @ self._directions.T

    def rank_references(self, embedding: ArrayLike) -> np.ndarray:
        """Return the references' indices, in descending order of cosine to one embedding."""
        return np.argsort(-self._compare(np.asarray(embedding)[None])[1][0])

    def compute_ood_scores(self, embeddings: ArrayLike) -> np.ndarray:
        """Return each embedding's distance to its nearest reference, relative to that to the mean.

        The division discounts what is unusual for every class alike, such as a new background. It
        is partial, so that an image from another domain still gets the highest score.
        """
        embeddings, scores, norms = np.asarray(embeddings), [], self.reference_norms
        for batch in np.split(
            embeddings, range(QUERY_BATCH_SIZE, len(embeddings), QUERY_BATCH_SIZE)
        ):
            squared_norms, projections = self._compare(batch)
            squared_distances = squared_norms + (norms * (norms - 2 * projections)).min(1)
            distances = np.sqrt(squared_distances.clip(0) / len(self.mean))
            radii = np.sqrt(squared_norms / len(self.mean))
            scores.append(distances / (radii + EPSILON) ** RADIUS_EXPONENT)
        return np.concatenate(scores)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A model's reference images and its thresholds, which were set on held-out groups.

    Attributes:
        index: The training images, or a sample of them.
        names: The path of each reference within the training data.
        labels: The label of each reference.
        groups: The ID that it shares with the references of its label and group, such as a burst.
        ood_threshold: An image with a higher OOD score is 'unknown'.
        score_thresholds: Top scores, in ascending order.
        precisions: For each threshold, a lower bound on the fraction of right answers among those
            with at least that score. Also ascending.
    """

    index: EmbeddingIndex
    names: Sequence[str]
    labels: np.ndarray
    groups: np.ndarray
    ood_threshold: float
    score_thresholds: np.ndarray
    precisions: np.ndarray

    def get_score_threshold(self, precision: float = DEFAULT_PRECISION) -> float:
        """Return the lowest 'confident' score: infinity if no score supports `precision`."""
        check_precision(precision)
        threshold = self.score_thresholds[self.precisions >= precision].min(initial=np.inf)
        # An accurate model meets the precision on average even with its near ties included.
        return max(float(threshold), 1 - MAX_ERROR_RATIO * (1 - precision))

    def assess(
        self, scores: ArrayLike, embeddings: ArrayLike, precision: float = DEFAULT_PRECISION
    ) -> tuple[np.ndarray, list[str]]:
        """Return each image's OOD score and its status: 'confident', 'uncertain' or 'unknown'.

        Args:
            scores: The softmax of the model's logits, of shape (B, K).
            embeddings: As `extract_features` gives them, with one row for each image.
            precision: The fraction of 'confident' answers that must be right, among images of the
                training classes.
        """
        is_confident = np.asarray(scores).max(1) >= self.get_score_threshold(precision)
        ood_scores = self.index.compute_ood_scores(embeddings)
        statuses = np.select(
            [ood_scores > self.ood_threshold, is_confident], [UNKNOWN, CONFIDENT], UNCERTAIN
        )
        return ood_scores, statuses.tolist()

    def find_nearest(self, embedding: ArrayLike) -> list[int]:
        """Return the index of one reference of each group, nearest to `embedding` first."""
        order = self.index.rank_references(embedding)
        return order[np.sort(np.unique(self.groups[order], return_index=True)[1])].tolist()

    def serialize(self) -> dict[str, Any]:
        """Return the stored form, which holds only arrays, numbers and a string."""
        return {
            'format_version': FORMAT_VERSION,
            'channels': self.index.channels,
            'mean': self.index.mean,
            'std': self.index.std,
            'basis': self.index.basis.astype(np.float16),
            'basis_std': self.index.basis_std,
            'residual_std': self.index.residual_std,
            'references': self.index.references,
            'reference_norms': self.index.reference_norms,
            'names': '\0'.join(self.names),  # one string unpickles far faster than a list
            'labels': self.labels,
            'groups': self.groups,
            'ood_threshold': self.ood_threshold,
            'score_thresholds': self.score_thresholds,
            'precisions': self.precisions,
        }

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> 'Calibration':
        """Read the stored form, whose arrays may be tensors on the CPU."""
        if stored['format_version'] > FORMAT_VERSION:
            raise CheckpointError(
                f'The calibration has format version {stored["format_version"]}, but this release '
                f'reads up to {FORMAT_VERSION}. Upgrade fgreg_plugin.'
            )
        index = EmbeddingIndex(
            channels=np.asarray(stored['channels']),
            mean=np.asarray(stored['mean']),
            std=np.asarray(stored['std']),
            basis=np.asarray(stored['basis']).astype(np.float32),
            basis_std=np.asarray(stored['basis_std']),
            residual_std=float(stored['residual_std']),
            references=np.asarray(stored['references']),
            reference_norms=np.asarray(stored['reference_norms']),
        )
        return cls(
            index,
            names=str(stored['names']).split('\0'),
            labels=np.asarray(stored['labels']),
            groups=np.asarray(stored['groups']),
            ood_threshold=float(stored['ood_threshold']),
            score_thresholds=np.asarray(stored['score_thresholds']),
            precisions=np.asarray(stored['precisions']),
        )
