import errno
import re
from pathlib import Path

import pytest
from mmpretrain.registry import MODELS
from torch.utils.data import DataLoader

from fgreg_plugin import UsageError
from fgreg_plugin.cli import describe_error, main

from ..helpers import make_tiny_config


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('mmengine.runner.runner.collect_env', dict)  # which takes longest here
    cfg = make_tiny_config('plain_digits', 'run', log_level='INFO')
    monkeypatch.setattr('fgreg_plugin.training.experiment.read_config', lambda _: cfg)
    return lambda *options: main(['train', 'tiny', '--cfg-options', *options])


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('train_dataloder.batch_size=3', 'no setting train_dataloder. Did you mean train_datal'),
        ('test_evaluator.9.x=1', 'Index 9 exceeds'),
        ('val_evaluator=None', 'cannot be built: val_dataloader'),
        ('model.head.type=ACADHead', 'unknown type ACADHead. Did you mean ACADClsHead'),
        ('optim_wrapper.optimizer.type=Adamm', 'unknown type Adamm. Did you mean Adam'),
        ('train_dataloader.dataset.size=1', 'has the unknown option size'),
        ('train_cfg.max_epochs=many', "train_loop cannot be built: .*'many'"),
        ('randomness.seed=SEED', "an integer, got 'SEED'"),
        ('work_dir=/dev/null/run', '/dev/null/run: Not a directory'),
    ],
)
def test_a_wrong_setting_gets_one_line(train, option, message, capsys):
    assert train(option) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('a = 1\nmodel = dict(', 'line 2: model = dict('),
        ('a = b', "'b' is not defined"),
        ("_base_ = 'gone.py'", 'gone.py'),
        ("custom_imports = dict(imports=['gone'])", 'import gone'),
    ],
)
def test_a_broken_config_gets_one_line(text, message, tmp_path, capsys):
    (tmp_path / 'config.py').write_text(text)
    assert main(['train', str(tmp_path / 'config.py')]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_checkpoint_given_as_config_is_named(tmp_path, capsys):
    (tmp_path / 'model.pth').touch()
    assert main(['test', str(tmp_path / 'model.pth'), str(tmp_path)]) == 2
    assert 'go in --data-root' in capsys.readouterr().err


def test_a_fault_in_a_part_keeps_its_traceback(train, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, 'Faulty', lambda **settings: settings['absent'])
    with pytest.raises(KeyError, match='absent'):
        train('model.head.type=Faulty')


def test_a_fault_in_a_hook_keeps_its_traceback(train, monkeypatch):
    """The runner raises it again, as it raises its own refusals."""
    monkeypatch.setattr('mmengine.hooks.LoggerHook.before_run', lambda *_: len(None))
    with pytest.raises(TypeError, match='has no len'):
        train('log_level=ERROR')


@pytest.mark.parametrize('error', [UsageError('a.jpg is empty.'), OSError(errno.ENOSPC, 'Full')])
def test_a_workers_error_loses_its_traceback(error):
    def fail(batch):
        raise error

    with pytest.raises(type(error)) as caught:
        next(iter(DataLoader([0], num_workers=1, collate_fn=fail, multiprocessing_context='fork')))
    assert describe_error(caught.value) == str(error)


def test_details_go_to_the_log_file_alone(train, capsys):
    assert train('optim_wrapper.paramwise_cfg.bias_lr_mult=2') == 0
    printed, (log,) = capsys.readouterr().out, Path('run').glob('*/*.log')
    for detail in (
        'System environment',
        'Config:',
        'Hooks will be',
        'paramwise_options',
        ' - INFO',
    ):
        assert detail in log.read_text() and detail not in printed
    assert 'Epoch(val) [2]' in printed and log.name in printed and 'epoch_2.pth' in printed
