"""A work directory of format version 1 opens, tests and resumes, with the same predictions."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fgreg_plugin import Checkpoint, UsageError, evaluate_model, export_model, predict, train_model

from ..apis.helpers import train_tiny
from .write_own_data_run import create_images

STORED_RUN = Path(__file__).parent / 'version_1' / 'own_data'


@pytest.fixture(autouse=True)
def _restore_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_images(Path('data'))
    shutil.copytree(STORED_RUN, 'run')
    shutil.copy('run/model.pth', 'run/epoch_4.pth')


def test_predictions_and_metrics_are_unchanged():
    rows = list(csv.DictReader(Path('run/predictions.csv').read_text().splitlines()))
    for row, prediction in zip(rows, predict('run/model.pth', [row['path'] for row in rows])):
        assert prediction.labels[0] == row['label']
        assert prediction.scores[0] == pytest.approx(float(row['score']), abs=1e-5)
    result = evaluate_model('run/model.pth', data='data')
    assert (len(rows), result.num_images, result.num_excluded) == (20, 4, 16)
    assert result.metrics == pytest.approx(json.loads(Path('run/metrics.json').read_text()), 1e-4)


def test_an_export_keeps_its_keys_and_values():
    (file,) = export_model('run/model.pth', 'new.safetensors')
    actual = load_file(file.path)
    for key, expected in load_file('run/export/model.safetensors').items():
        assert torch.equal(actual[key], expected)


@pytest.mark.parametrize(
    'source', [{'data': 'data', 'work_dir': 'run'}, {'config': 'run/config.py'}]
)
def test_a_moved_run_resumes_with_its_split(source, tmp_path):
    record = Checkpoint('run/model.pth').data_record
    source = source | ({'data_root': 'data'} if 'config' in source else {})
    result = train_model(**source, resume=True, epochs=5)
    checkpoint = Checkpoint(result.checkpoint)
    assert result.work_dir == tmp_path / 'run'
    assert (checkpoint.format_version, checkpoint.meta['epoch']) == (2, 5)
    assert checkpoint.data_record.held_out == record.held_out
    (archived,) = tmp_path.glob('run/before_*/model.pth')
    assert evaluate_model(archived, data='data').num_images == 4


def test_the_model_keeps_its_split_when_a_later_run_fails():
    for path in Path('data').glob('*/*.bmp'):
        Path('other', path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).rotate(90).save(Path('other', *path.parts[1:]))
    with pytest.raises(UsageError, match='names of training images'):
        evaluate_model('run/model.pth', data='other')
    with pytest.raises(UsageError, match='diverged'):
        train_tiny('other', 'run', {'optim_wrapper.optimizer.lr': float('1e38')}, epochs=3)
    (archived,) = Path('run').glob('**/model.pth')
    assert evaluate_model(archived, data='data').num_excluded == 16
