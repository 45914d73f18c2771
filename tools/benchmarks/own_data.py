"""Measures the default of `fgreg train --data` beside a linear probe on the same backbone."""

import argparse
import csv
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from fgreg_plugin import load, train_model
from fgreg_plugin.engine.frozen.linear_fits import fit_discriminant
from fgreg_plugin.files import compute_digest
from fgreg_plugin.training.experiment import Experiment

# By the image's digest. All runs have one frozen backbone, and field sets share test images.
test_features: dict[str, list[Tensor]] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'sets',
        nargs='+',
        type=Path,
        help='each with train/ and test/ class directories, or made by tools/make_field_data.py',
    )
    parser.add_argument('--out', type=Path, help='keep the work directories here')


@torch.no_grad()
def _compute_features(model: Any, paths: list[Path]) -> list[Tensor]:
    digests = [compute_digest(path) for path in paths]
    for path, digest in zip(paths, digests):
        if digest not in test_features:
            inputs = model.normalize(model.preprocess(path)[None])
            test_features[digest] = [*model.classifier.extract_feat(inputs)]
    return [torch.cat(stage) for stage in zip(*map(test_features.get, digests))]


def _fit_without_swap(work_dir: Path) -> Any:
    experiment = Experiment.read(work_dir / 'config.py')
    experiment.apply_options({'model.head.noise': 'none'})
    experiment.set_work_dir(work_dir / 'without_swap')
    with experiment.open_runner() as runner:
        runner.train()
    return runner


def _describe_field_run(directory: Path, assessment: Any) -> str:
    with open(directory / 'truth.csv', encoding='utf-8') as file:
        wrong = {row['path'] for row in csv.DictReader(file) if row['species'] != row['true']}
    suspects = {finding.path for finding in assessment.findings[: 2 * len(wrong)]}
    return f'wrong labels among the first 2N suspects {len(wrong & suspects)}/{len(wrong)}'


@torch.no_grad()
def _measure_set(directory: Path, work_dir: Path) -> str:
    is_field = (directory / 'truth.csv').is_file()
    with redirect_stdout(io.StringIO()), torch.enable_grad():
        data = directory / ('field/labels.csv' if is_field else 'train')
        result = train_model(data=data, work_dir=work_dir, cfg_options={'log_level': 'ERROR'})
        runner = _fit_without_swap(work_dir)
    model, results = load(result.checkpoint), runner.train_loop.cross_validation
    paths = sorted(directory.glob('fresh/*/*' if is_field else 'test/*/*'))
    labels = np.array([model.classes.index(path.parent.name) for path in paths])
    features, width = _compute_features(model, paths), results.probe_width

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(results.embeddings[:, :width], results.table.labels)
    training = results.embeddings, torch.from_numpy(results.table.labels), results.train_weights[-1]
    discriminant = fit_discriminant(*training, len(model.classes))
    predictions = {
        'probe': probe.predict(features[-1][:, :width]),
        'discriminant': discriminant.compute_logits(features[-1]).argmax(1).numpy(),
        'mid branch': runner.classifier.head.cpu().eval()(features).argmax(1).numpy(),
        'swap (default)': model.classifier.head(features).argmax(1).numpy(),
    }
    estimate: Any = result.assessment and result.assessment.estimates['model']
    if is_field:
        figures = {name: balanced_accuracy_score(labels, x) for name, x in predictions.items()}
        title, note = 'balanced accuracy', f'{estimate.balanced_accuracy:.1f}, '
        note += _describe_field_run(directory, result.assessment)
    else:
        figures = {name: (x != labels).mean() for name, x in predictions.items()}
        title, note = 'errors', f'{100 - estimate.accuracy:.1f}'
        is_wrong = results.logits['model'].argmax(1).numpy() != results.table.labels
        note += (
            f', without the swap {100 * np.average(is_wrong, weights=results.score_weights):.1f}'
        )
    listing = ', '.join(f'{name} {100 * value:.1f}' for name, value in figures.items())
    return f'{directory.name}, {title} (%) on {len(paths)} images: {listing}; estimate {note}'


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for directory in args.sets:
            work_dir = Path(args.out or temporary_directory, directory.name)
            print(_measure_set(directory, work_dir), flush=True)
