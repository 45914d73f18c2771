"""`evaluate_model` shows each wrong image beside its nearest training images."""

import json
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from fgreg_plugin import evaluate_model

from ..apis.helpers import create_images, read_names, train_tiny
from ..inference.helpers import run_cli

NEXT_LABEL = {'auk': 'tit', 'tit': 'wren', 'wren': 'auk'}


@pytest.fixture(scope='module')
def run_directory(tmp_path_factory):
    """A run on a frozen backbone, and `test`: each image as a JPEG, under the next label."""
    root = tmp_path_factory.mktemp('nearest')
    torch.manual_seed(0)
    torch.save(timm.create_model('test_resnet').state_dict(), root / 'backbone.pth')
    options = {'model.backbone.pretrained': str(root / 'backbone.pth')}
    train_tiny(create_images(root / 'data', seed=0, count=6), root / 'run', options)
    for path in root.glob('data/*/*.png'):
        (directory := root / 'test' / NEXT_LABEL[path.parent.name]).mkdir(
            parents=True, exist_ok=True
        )
        Image.open(path).save(directory / f'{path.stem}.jpg', quality=100, subsampling=0)
    return root


@pytest.fixture(autouse=True)
def _copy_run(run_directory, tmp_path, monkeypatch):
    shutil.copytree(run_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_page():
    """Return the page, and for each wrong image the paths of the thumbnails in its row."""
    page = Path('r/errors.html').read_text('utf-8')
    rows = [re.findall('alt="([^"]*)"', row) for row in page.split('card row comparison')[1:]]
    assert rows
    return page, rows


def write_page():
    options = {'test_dataloader.dataset.split': 'all'}
    result = evaluate_model('run/model.pth', data='test', report_directory='r', cfg_options=options)
    assert not result.is_validation_model
    return read_page()


def test_the_nearest_training_image_of_a_copy_is_its_original():
    page, rows = write_page()
    for wrong, original, *others in (map(Path, row) for row in rows):
        assert (NEXT_LABEL[original.parent.name], original.stem) == (wrong.parent.name, wrong.stem)
        assert len({original, *others}) == 5
        assert {path.parent.name for path in others[2:]} == {wrong.parent.name}
    assert 'No image file' not in page and str(Path.cwd()) not in page


def test_validation_images_are_not_shown_as_training_images(capsys):
    assert run_cli('test', 'run/model.pth', '--report', 'r', '--out', 'metrics.json') == 0
    assert 'the head that was fitted without them' in capsys.readouterr().out
    assert json.loads(Path('metrics.json').read_text())['is_validation_model'] is True
    page, rows = read_page()
    assert {name for row in rows for name in row[1:]} <= {*read_names(Path('run'), 'train')}
    assert min(map(len, rows)) >= 4 and 'No image file' not in page


def test_other_images_under_the_training_images_names_are_not_shown():
    create_images(Path('data'), seed=1, count=6)
    page, rows = write_page()
    assert {len(row) for row in rows} == {1} and 'were moved, changed or deleted' in page


def test_a_checkpoint_without_a_calibration_shows_the_wrong_images_alone():
    torch.save(torch.load('run/model.pth') | {'calibration': None}, 'run/model.pth')
    page, rows = write_page()
    assert {len(row) for row in rows} == {1} and 'has no index of its training images' in page
