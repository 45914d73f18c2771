"""Measures a checkpoint's scores, statuses and OOD scores on fresh and on unknown classes."""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from fgreg_plugin import predict
from fgreg_plugin.inference import Prediction


def predict_directory(checkpoint: Path, directory: Path) -> list[Prediction]:
    return list(predict(checkpoint, sorted(directory.glob('*/*'))))


def measure_confidence(fresh: list[Prediction], unknown: list[Prediction]) -> dict[str, float]:
    """Return the figures as fractions. The top score's AUROC is the baseline of the OOD score's."""
    is_unknown = np.arange(len(fresh) + len(unknown)) >= len(fresh)
    rows = [(p.scores[0], p.ood_score, p.status) for p in fresh + unknown]
    scores, ood_scores, statuses = map(np.array, zip(*rows))
    is_right = np.array([p.labels[0] == Path(p.path).parent.name for p in fresh])
    is_confident = statuses[~is_unknown] == 'confident'
    return {
        'fresh_images': len(fresh),
        'accuracy': is_right.mean(),
        'mean_score': scores[~is_unknown].mean(),
        'confident_coverage': is_confident.mean(),
        'confident_precision': is_right[is_confident].mean(),
        'fresh_called_unknown': (statuses[~is_unknown] == 'unknown').mean(),
        'unknown_called_unknown': (statuses[is_unknown] == 'unknown').mean(),
        'unknown_called_confident': (statuses[is_unknown] == 'confident').mean(),
        'ood_score_auroc': roc_auc_score(is_unknown, ood_scores),
        'top_score_auroc': roc_auc_score(is_unknown, -scores),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', type=Path)
    parser.add_argument('fresh', type=Path, help='CLASS/IMAGE files that it has not trained on')
    parser.add_argument('unknown', type=Path, help='CLASS/IMAGE files of other classes')


def run(args: argparse.Namespace) -> None:
    results = (predict_directory(args.checkpoint, path) for path in (args.fresh, args.unknown))
    print(json.dumps({k: round(v, 3) for k, v in measure_confidence(*results).items()}, indent=2))
