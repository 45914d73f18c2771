"""Finds the suspect images of a dataset: wrong labels, outliers, duplicates and damaged files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..datasets.common import Sample
from ..datasets.saved_split import SplitRecord
from ..engine.frozen.image_table import ImageTable
from .audit_records import AuditFinding, IssueType

MIN_ERROR_PROBABILITY = 0.05
MIN_OUTLIER_Z_SCORE = 4
NEIGHBOR_COUNT = 3  # so that two stray images do not vouch for each other
MAX_REFERENCES, QUERY_BATCH_SIZE = 8192, 1024
MAD_TO_STD = 1.4826


def _make_finding(
    sample: Sample,
    issue_type: IssueType,
    suggested_label: str | None = None,
    score: float | None = None,
    related: Sample | None = None,
) -> AuditFinding:
    related_names = (related.name, related.path) if related else (None, None)
    return AuditFinding(
        sample.name, sample.path, issue_type, sample.label, suggested_label, score, *related_names
    )


def _normalize_embeddings(embeddings: Tensor) -> Tensor:
    return F.normalize(embeddings - embeddings.mean(0), dim=1)


def find_label_errors(
    table: ImageTable, posteriors: Tensor, embeddings: Tensor
) -> list[AuditFinding]:
    """List the doubtful labels by their probability of being wrong, given `posteriors` (N, K)."""
    labels, vectors = torch.from_numpy(table.labels), _normalize_embeddings(embeddings)
    alternatives = posteriors.double().scatter(1, labels[:, None], 0)
    probabilities, findings = alternatives.sum(1), []
    for index in probabilities.argsort(descending=True, stable=True).tolist():
        if probabilities[index] < MIN_ERROR_PROBABILITY:
            break
        suggestion = int(alternatives[index].argmax())
        members = (labels == suggestion).nonzero()[:MAX_REFERENCES, 0]
        nearest = members[(vectors[members] @ vectors[index]).argmax()] if len(members) else None
        findings.append(
            _make_finding(
                table.samples[index],
                'label_error',
                table.classes[suggestion],
                float(probabilities[index]),
                None if nearest is None else table.samples[nearest],
            )
        )
    return findings


def find_outliers(table: ImageTable, embeddings: Tensor) -> list[AuditFinding]:
    """List the images that are far from all other scenes, by a robust z-score of that distance."""
    vectors, scenes = _normalize_embeddings(embeddings), torch.from_numpy(table.scenes)
    references = torch.from_numpy(np.unique(table.scenes, return_index=True)[1])
    references = references[:: len(references) // MAX_REFERENCES + 1]
    if len(references) <= NEIGHBOR_COUNT:
        return []
    distances, nearest = [], []
    for batch in torch.arange(len(vectors)).split(QUERY_BATCH_SIZE):
        similarities = vectors[batch] @ vectors[references].T
        similarities[scenes[batch, None] == scenes[references]] = -1
        values, indices = similarities.topk(NEIGHBOR_COUNT)
        distances.append(1 - values.mean(1))
        nearest += references[indices[:, 0]].tolist()
    deviations = torch.cat(distances) - torch.cat(distances)[references].median()
    z_scores = deviations / (MAD_TO_STD * deviations[references].abs().median() + 0.01)
    return [
        _make_finding(
            table.samples[i], 'outlier', None, float(z_scores[i]), table.samples[nearest[i]]
        )
        for i in z_scores.argsort(descending=True).tolist()
        if z_scores[i] > MIN_OUTLIER_Z_SCORE
    ]


def _generate_duplicates(
    members: list[Sample], records: Mapping[str, SplitRecord]
) -> Iterator[AuditFinding]:
    """Yield all but one image of a scene, so that deleting the listed files loses no scene."""
    first_by_digest = {records[members[0].name].digest: members[0]}
    for sample in members[1:]:
        first = first_by_digest.setdefault(records[sample.name].digest, sample)
        related = members[0] if first is sample else first
        suggestion = None if related.label == sample.label else related.label
        issue_type: IssueType = 'near_duplicate' if first is sample else 'exact_duplicate'
        yield _make_finding(sample, issue_type, suggestion, None, related)


def find_duplicates(
    samples: Sequence[Sample], records: Mapping[str, SplitRecord], doubts: Mapping[str, float]
) -> list[AuditFinding]:
    """List the copies in all splits: exact ones first, and of each type those with another label.

    Of each scene, the unlisted image is the training image whose label has the least of `doubts`.
    """
    scenes = defaultdict(list)
    for sample in sorted(samples, key=lambda s: (s.split != 'train', doubts.get(s.name, 0))):
        if record := records.get(sample.name):
            scenes[record.duplicate_key].append(sample)
    findings = [f for members in scenes.values() for f in _generate_duplicates(members, records)]
    return sorted(findings, key=lambda f: (f.issue_type, f.suggested_label is None))


def find_unreadable(samples: Sequence[Sample], errors: Mapping[str, str]) -> list[AuditFinding]:
    """List the samples whose names have `errors`."""
    return [_make_finding(sample, 'unreadable') for sample in samples if sample.name in errors]
