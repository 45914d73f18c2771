"""What a run on the user's data learns about its model and its data, from held-out images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.dist import is_main_process
from torch import Tensor

from ..checkpoints import Checkpoint
from ..datasets.groups import balance_classes, compute_group_weights
from ..engine.fast.loops import FastOptions
from ..engine.frozen.cross_validation import CrossValidation
from ..engine.frozen.features import FeatureExtractor, create_progress_bar
from ..engine.frozen.image_table import GIVEN_FOLD, build_image_table
from ..engine.frozen.loop import get_probe_width, is_frozen_fit
from ..engine.provenance import list_labelled_datasets
from ..evaluation import audit
from ..evaluation.audit_records import AuditFinding
from ..evaluation.estimate import AccuracyEstimate, estimate_accuracy
from ..models.calibration import fit_calibration
from ..models.heads import compute_logits
from ..models.pixel_model import PixelModel
from ..runtime.calibration import Calibration

SUMMARY_FORMAT_VERSION = 1
MIN_CALIBRATION_WEIGHT = 0.2  # of its scene's mean; below it, the scene contradicts the label


@dataclass(frozen=True)
class Assessment:
    """The estimated accuracy, the audit and the calibration of a model trained on your own data.

    Attributes:
        estimates: The 'model', and beside it each linear classifier that was fitted: 'probe',
            'high', and with SPS 'mid' and 'joint'. Empty if no image could be held out.
        blend_weights: Each of those classifiers' fraction of the model; empty if it was fine-tuned.
        source: 'cross_validation' or 'validation_split'.
        image_count: The number of images that the estimates rest on.
        group_count: The number of their groups.
        unscored_classes: The classes of which no group could be held out.
        findings: The suspect images, as in audit.csv.
        calibration: Gives `predict` its status and OOD score.
    """

    estimates: dict[str, AccuracyEstimate]
    blend_weights: dict[str, float]
    source: str
    image_count: int
    group_count: int
    unscored_classes: list[str]
    findings: list[AuditFinding]
    calibration: Calibration | None

    def serialize(self) -> dict[str, Any]:
        """Return the content of summary.json."""

        def serialize_estimate(name: str) -> dict[str, Any]:
            values = self.estimates.get(name) or [None] * 4
            keys = (
                'accuracy',
                'accuracy_interval',
                'balanced_accuracy',
                'balanced_accuracy_interval',
            )
            return dict(zip(keys, values))

        return {
            'format_version': SUMMARY_FORMAT_VERSION,
            **serialize_estimate('model'),
            'probe': serialize_estimate('probe'),
            'source': self.source,
            'image_count': self.image_count,
            'group_count': self.group_count,
            'unscored_classes': self.unscored_classes,
            'candidates': {
                name: serialize_estimate(name) | {'weight': round(weight, 3)}
                for name, weight in self.blend_weights.items()
            },
            'issue_counts': dict(Counter(finding.issue_type for finding in self.findings)),
        }


def _cross_validate_fine_tuned(runner: Any, checkpoint: Checkpoint) -> CrossValidation:
    """Fit the linear classifiers on a fine-tuned model's features, and add its own logits."""
    classifier, table = runner.classifier, build_image_table(runner)
    checkpoint.load_into(classifier)

    def select_outputs(feats: Sequence[Tensor]) -> list[Tensor]:
        return [
            compute_logits(classifier.head, feats),
            PixelModel(classifier).pool_last_stage(feats),
        ]

    pipeline = Compose(runner.cfg.test_dataloader.dataset.pipeline)
    extractor = FeatureExtractor(classifier, pipeline, select_outputs, FastOptions(bf16=False))
    with create_progress_bar(len(table.samples)) as bar:
        batches = [*extractor.generate_rows([sample.path for sample in table.samples], bar)]
    logits, embeddings = torch.from_numpy(np.concatenate(batches)).tensor_split(
        [len(table.classes)], 1
    )
    results = CrossValidation(table, embeddings, get_probe_width(classifier, embeddings))
    results.logits['model'] = logits
    return results


def _audit_data(results: CrossValidation, dataset: Any, candidate: str) -> list[AuditFinding]:
    table, embeddings, saved = results.table, results.embeddings, dataset.saved
    label_errors = audit.find_label_errors(table, results.infer_true_classes(candidate), embeddings)
    doubts = {finding.path: finding.score or 0 for finding in label_errors}
    readable = [sample for sample in dataset.all_samples if sample.name not in saved.unreadable]
    return [
        *label_errors,
        *audit.find_unreadable(dataset.all_samples, saved.unreadable),
        *audit.find_outliers(table, embeddings),
        *audit.find_duplicates(readable, saved.records, doubts),
    ]


def _calibrate(results: CrossValidation, is_used: np.ndarray, is_held_out: np.ndarray) -> Any:
    table, weights = results.table, results.score_weights
    is_credible = weights > MIN_CALIBRATION_WEIGHT * compute_group_weights(table.scenes)
    weights = balance_classes(weights * (is_used & is_credible), table.labels)
    if not weights[is_held_out].any():
        return None
    names = [sample.name for sample in table.samples]
    arguments = results.logits['model'], table.labels, weights, table.groups, results.embeddings
    return fit_calibration(
        *arguments,
        names,
        is_held_out,
        channels=slice(results.probe_width),
        is_calibrated=bool(results.blend_weights),
    )


def assess_run(runner: Any, checkpoint: Checkpoint) -> Assessment | None:
    """Assess the `checkpoint` of a finished run, or return None if its data is of another type."""
    datasets = list_labelled_datasets(runner.train_dataloader.dataset)
    if not (is_main_process() and len(datasets) == 1 and runner.cfg.get('test_dataloader')):
        return None
    is_frozen = is_frozen_fit(runner.cfg)
    results = (
        runner.train_loop.cross_validation
        if is_frozen
        else _cross_validate_fine_tuned(runner, checkpoint)
    )
    table = results.table
    is_given = table.folds == GIVEN_FOLD
    # The data's own validation split may share groups with its training images.
    is_separate = table.is_validation & ~np.isin(table.groups, table.groups[~table.is_validation])
    uses_folds = is_frozen and not (is_given & is_separate).any()
    is_scored = results.is_held_out & (~is_given if uses_folds else is_separate)
    columns = [
        c[is_scored] for c in (table.labels, results.score_weights, table.scenes, table.groups)
    ]
    estimates = {
        name: estimate_accuracy(logits.argmax(1).numpy()[is_scored], *columns)
        for name, logits in (results.logits.items() if is_scored.any() else ())
    }
    scored_labels = set(table.labels[is_scored].tolist())
    # A fine-tuned model's logits are held out on the validation split alone.
    return Assessment(
        estimates,
        results.blend_weights,
        'cross_validation' if uses_folds else 'validation_split',
        int(is_scored.sum()),
        len(np.unique(table.groups[is_scored])),
        [name for label, name in enumerate(table.classes) if label not in scored_labels],
        _audit_data(results, datasets[0], 'model' if is_frozen else 'high'),
        _calibrate(
            results, ~(is_given & is_frozen), results.is_held_out if is_frozen else is_scored
        ),
    )
