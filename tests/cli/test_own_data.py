import csv
import json
import shutil

import pytest
import torch
from mmpretrain.registry import METRICS

from fgreg_plugin import load
from fgreg_plugin.cli import main
from fgreg_plugin.training.config_files import read_config

from ..datasets.own_files import add_classes

# 17 training images, so a last batch of one; and a class of one image.
COUNTS = {'2': 10, '10': 10, '{{_base_.x}} é 山雀': 1}
QUICK = ['model.backbone.pretrained=False', 'log_level=ERROR']


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def train(data, work_dir, *arguments):
    tiny = ('--backbone', 'test_resnet', '--size', 32, '--epochs', 1, '--cfg-options', *QUICK)
    return run_cli('train', '--data', data, '--work-dir', work_dir, *tiny, *arguments)


def weights(checkpoint):
    return torch.cat([parameter.flatten() for parameter in load(checkpoint).parameters()])


@pytest.fixture
def data(tmp_path):
    return add_classes(tmp_path / 'data', **COUNTS)


def test_from_directories_to_predictions_and_a_repeated_run(data, tmp_path, capsys):
    (data / '2' / 'notes.txt').touch()
    run = tmp_path / 'run'
    assert train(data, run) == 0
    printed = capsys.readouterr().out
    assert '21 readable images in 3 classes' in printed and 'notes.txt' in printed
    config, model = run / 'config.py', run / 'model.pth'

    again = tmp_path / 'again'
    again.mkdir()
    (again / 'config.py').write_text('mine = 1')
    assert run_cli('train', config, '--work-dir', again) == 0
    assert torch.equal(weights(model), weights(again / 'model.pth'))
    assert set(read_config(str(again / 'config.py')).test_dataloader.dataset.classes) == {*COUNTS}
    assert [file.read_text() for file in again.glob('before_*/*')] == ['mine = 1']

    assert run_cli('predict', model, data, '--out', tmp_path / 'p.csv') == 0
    with open(tmp_path / 'p.csv', encoding='utf-8-sig') as file:
        predicted = {row['path']: row['label'] for row in csv.DictReader(file)}
    assert len(predicted) == 21 and set(predicted.values()) <= COUNTS.keys()
    held_out = [n for n, e in json.loads((run / 'split.json').read_text()).items() if e[0] == 'val']
    right = [predicted[str(data / name)] == name.split('/')[0] for name in held_out]

    moved = run.rename(tmp_path / 'moved')
    both = (moved / 'config.py', moved / 'model.pth', '--work-dir', tmp_path / 'test')
    assert run_cli('test', *both, '--out', tmp_path / 't.json') == 0
    assert json.loads((tmp_path / 't.json').read_text())['accuracy/top1'] == 25 * sum(right)
    out = tmp_path / 'attack'
    quick = ('--eps', '8/255', '--max-images', 1, '--no-checks')
    assert run_cli('robustness', *both[1:], *quick, '--out', out) == 0
    assert (out / 'robustness.html').is_file()


def test_resuming_keeps_edits_and_a_new_run_loses_nothing(data, tmp_path, capsys):
    run = tmp_path / 'run'
    assert train(data, run, '--method', 'acad+sps') == 0
    (run / 'config.py').write_text((run / 'config.py').read_text() + 'mine = 1\n')
    assert train(data, run, '--resume', '--method', 'plain') == 2
    assert '--method acad+sps' in capsys.readouterr().err
    assert train(data, run, '--resume', '--epochs', 2) == 0
    cfg = read_config(str(run / 'config.py'))
    assert (cfg.mine, cfg.train_cfg.max_epochs, cfg.resume) == (1, 2, False)
    before = {(run / name).read_bytes() for name in ('config.py', 'model.pth', 'epoch_2.pth')}
    assert train(data, run, '--method', 'acad') == 0
    assert before <= {file.read_bytes() for file in run.glob('before_*/*')}


def test_a_csv_with_no_image_to_spare_trains_without_validation(data, tmp_path, capsys):
    (tmp_path / 'a.csv').write_text('path;label\n2\\0.png;x\n10\\0.png;y\n')
    assert train(tmp_path / 'a.csv', tmp_path / 'run', '--image-dir', data, '--method=plain') == 0
    assert 'no validation' in capsys.readouterr().out
    other = add_classes(
        tmp_path / 'other', x=1
    )  # directories, to which the run's --image-dir is alien
    model = tmp_path / 'run' / 'model.pth'
    assert run_cli('test', model, '--data-root', other, '--work-dir', tmp_path / 'test') == 0


def test_a_failed_download_gets_one_line(data, tmp_path, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise ConnectionError('No route.\nMore detail.')

    monkeypatch.setattr('timm.models._builder.load_pretrained', offline)
    assert train(data, tmp_path / 'run', '--cfg-options', 'model.backbone.pretrained=True') == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert 'weights of test_resnet: No route. To train without' in line


def test_copies_across_given_splits_are_reported(data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / 'split' / 'train')
    shutil.copytree(data / '2', tmp_path / 'split' / 'val' / '2')
    assert train(tmp_path / 'split', tmp_path / 'run', '--no-validate') == 0
    assert 'validation and tests: 10 ' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['--backbone', 'resnet19'], 'resnet19'),
        (['plain_digits', '--method', 'sps'], 'either --data'),
        (['--cfg-options', *QUICK, 'model.head.num_classes=7'], 'num_classes=7'),
        (['--image-dir', 'data'], 'goes with a label file'),
        (['--work-dir', 'data/run'], 'outside the data'),
    ],
)
def test_invalid_arguments_are_named(data, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert train(data, 'run', '--method=plain', *arguments) == 2
    assert message in capsys.readouterr().err


def test_top_5_is_left_out_for_three_classes():
    metric = METRICS.build(dict(type='Accuracy', topk=(1, 5)))
    metric.dataset_meta = {}  # as a Runner's loop sets it
    scores = torch.tensor([0.2, 0.7, 0.1])
    metric.process(None, [{'pred_score': scores, 'gt_label': torch.tensor([k])} for k in (0, 1)])
    assert metric.evaluate(2) == {'accuracy/top1': 50}
