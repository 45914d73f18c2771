"""A run changes only its own directory, and only once it is sure to start."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fgreg_plugin import Checkpoint, UsageError, evaluate_model, train_model
from fgreg_plugin.cli import main
from fgreg_plugin.datasets import Digits
from fgreg_plugin.signals import DEFAULT_HANDLERS

from ..helpers import ROOT, make_tiny_config
from .helpers import create_images, read_files, train_tiny


@pytest.fixture
def offline(monkeypatch):
    def fail(*args, **kwargs):
        raise ConnectionError('No route.')

    monkeypatch.setattr('timm.models._builder.load_pretrained', fail)


def test_a_copied_run_trains_in_the_copy(birds, tmp_path):
    original, files = birds[1].work_dir, read_files(birds[1].work_dir)
    shutil.copytree(original, 'copy')
    for epochs in (2, 3):
        assert (
            train_model('copy/config.py', resume=True, epochs=epochs).work_dir == tmp_path / 'copy'
        )
    assert Checkpoint('copy/model.pth').meta['epoch'] == 3 and read_files(original) == files


def test_an_edited_work_dir_setting_is_obeyed(birds, tmp_path):
    config = shutil.copytree(birds[1].work_dir, tmp_path / 'copy') / 'config.py'
    config.write_text(config.read_text() + "work_dir = 'elsewhere'\n")
    assert train_model(config).work_dir == tmp_path / 'elsewhere'


def test_an_edited_saved_config_is_archived(tmp_path):
    config = make_tiny_config('plain_digits', 'run', **{'train_cfg.max_epochs': 1})
    train_model(config)
    Path('run/plain_digits.py').write_text('mine = 1')
    train_model(config)
    assert [path.read_text() for path in tmp_path.glob('run/before_*/*.py')] == ['mine = 1']


@pytest.mark.parametrize(
    'options',
    [
        {'resume': True, 'epochs': 5, 'cfg_options': {'model.backbone.channels': (8, 8, 8, 8)}},
        {'resume': 'missing.pth', 'epochs': 5},
        {'cfg_options': {'model.backbone.pretrained': True}},
    ],
    ids=['another model', 'no checkpoint', 'failed download'],
)
def test_a_rejected_run_changes_nothing(birds, tmp_path, offline, options):
    run = shutil.copytree(birds[1].work_dir, tmp_path / 'run')
    data = create_images(shutil.copytree(birds[0], tmp_path / 'data'), seed=1, prefix='new_')
    files = read_files(run)
    with pytest.raises(UsageError):
        train_tiny(data, run, **options)
    assert read_files(run) == files


def test_resuming_downloads_nothing(birds, tmp_path, offline):
    run = shutil.copytree(birds[1].work_dir, tmp_path / 'run')
    result = train_tiny(birds[0], run, {'model.backbone.pretrained': True}, resume=True, epochs=2)
    assert Checkpoint(result.checkpoint).meta['epoch'] == 2


def test_resuming_by_iterations_loads_only_the_remaining_batches(tmp_path, monkeypatch):
    loaded, get_item = [], Digits.__getitem__
    monkeypatch.setattr(
        Digits, '__getitem__', lambda self, i: loaded.append(i) or get_item(self, i)
    )
    options = {
        'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=8, val_interval=99),
        'train_dataloader.num_workers': 0,
        'default_hooks.checkpoint': dict(by_epoch=False, interval=6),
        'log_processor.by_epoch': False,
        'param_scheduler': None,
        'fast': False,
    }
    train_model(config := make_tiny_config('plain_digits', tmp_path, **options), validate=False)
    expected = loaded[-32:]
    loaded.clear()
    train_model(config, validate=False, resume=tmp_path / 'iter_6.pth')
    assert loaded == expected


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM])
def test_a_swallowed_signal_still_ends_the_run(tmp_path, monkeypatch, request, number):
    previous = signal.signal(number, DEFAULT_HANDLERS[number])  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(number, previous))

    def swallow_signal():
        with suppress(BaseException):  # as MMEngine's bare `except` clauses do
            signal.raise_signal(number)
        return {}

    monkeypatch.setattr('mmengine.runner.runner.collect_env', swallow_signal)
    make_tiny_config('plain_digits', 'run').dump('config.py')
    try:
        status = main(['train', 'config.py'])
    except SystemExit as exit:
        status = exit.code
    assert status == 128 + number and not [*tmp_path.glob('run/*.pth')]


def test_sigterm_while_writing_leaves_no_partial_file(birds, tmp_path, monkeypatch):
    monkeypatch.setattr(os, 'fsync', lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match='143'):
        main(['predict', str(birds[1].checkpoint), str(birds[0]), '--out', 'out.csv'])
    assert not [*tmp_path.iterdir()]


def run_launcher(*arguments, **options):
    script = 'import sys, fgreg_launcher; sys.exit(fgreg_launcher.main())'
    env = os.environ | {'PYTHONPATH': str(ROOT), 'PYTHONIOENCODING': 'cp1252'}
    command = [sys.executable, '-c', script, *map(str, arguments)]
    return subprocess.run(command, env=env, stderr=subprocess.PIPE, **options)


def test_a_closed_pipe_loses_no_output_file(birds):
    read_end, write_end = os.pipe()
    os.close(read_end)
    run_launcher('test', birds[1].checkpoint, '--out', 'x.json', '--report', 'r', stdout=write_end)
    assert Path('x.json').is_file() and Path('r/errors.html').is_file()


def test_standard_output_is_utf8_and_the_process_ends_quietly(birds):
    shutil.copy(birds[0] / 'auk' / '0.png', '山雀.png')
    process = run_launcher('predict', birds[1].checkpoint, '山雀.png', stdout=subprocess.PIPE)
    (notice,) = process.stderr.decode().splitlines()  # this model has learnt nothing
    assert '山雀.png,' in process.stdout.decode() and notice.startswith('No answer is confident')


def test_names_reach_the_terminal_escaped(tmp_path, capsys):
    data = create_images(tmp_path / os.fsdecode(b'm\xe9sanges'), seed=0)
    (data / 'auk').rename(data / '\x1b[2Jauk')
    (data / 'tit' / '\x1b[2J.txt').touch()
    checkpoint = train_tiny(data, None, {'log_level': 'INFO'}).checkpoint
    assert main(['test', str(checkpoint), '--report', 'report']) == 0
    assert main(['predict', str(checkpoint), '\x1b[2Jmissing']) == 2
    printed = ''.join(capsys.readouterr())
    assert '\x1b' not in printed and r'\x1b[2Jauk' in printed and r'\x1b[2Jmissing' in printed


def test_a_last_batch_of_one_is_rejected_only_where_batch_norm_fails(birds, tmp_path):
    options = {'train_dataloader.batch_size': 23, 'train_dataloader.drop_last': False}
    with pytest.raises(UsageError, match=r'last training batch has one image.*drop_last'):
        train_tiny(birds[0], 'small', options)
    assert train_tiny(birds[0], 'large', options, size=64).checkpoint


@pytest.mark.parametrize(
    ('dataset', 'directories', 'message'),
    [
        ({'type': 'CustomDataset'}, ['.ipynb_checkpoints'], 'ipynb_checkpoints.*`data`'),
        ({'type': 'ImageNet', 'data_prefix': ''}, [], '3 directories: auk, tit, wren.*`data`'),
    ],
)
def test_class_directories_in_a_stock_config_are_named(tmp_path, dataset, directories, message):
    data = create_images(tmp_path / 'data', seed=0, count=1)
    for name in directories:
        shutil.copytree(data / 'auk', data / name)
    config = make_tiny_config('plain_digits', 'run', **{'model.head.num_classes': 3})
    config.train_dataloader.dataset = dict(dataset, data_root=str(data))
    with pytest.raises(UsageError, match=message):
        train_model(config, validate=False)


def test_early_stopping_does_not_break_a_test(tmp_path):
    hook = dict(type='EarlyStoppingHook', monitor='accuracy/top1', rule='greater')
    config = make_tiny_config('plain_digits', 'run', custom_hooks=[hook])
    assert evaluate_model(train_model(config).checkpoint, config=config).num_images == 21


def test_custom_imports_finds_a_module_in_the_current_directory(tmp_path):
    Path('fgreg_test_lab_module.py').write_text('')
    config = make_tiny_config('plain_digits', 'run', **{'train_cfg.max_epochs': 1})
    config.custom_imports = dict(imports=['fgreg_test_lab_module'])
    config.dump('config.py')
    assert train_model('config.py').checkpoint


def test_a_copy_of_only_the_files_trains_in_the_copy(birds, tmp_path):
    shutil.copytree(birds[1].work_dir, 'copy', ignore=shutil.ignore_patterns('.*', '2*'))
    assert train_model('copy/config.py', resume=True, epochs=2).work_dir == tmp_path / 'copy'


def test_resuming_from_a_saved_config_keeps_the_data_of_its_last_run(birds, tmp_path):
    config = shutil.copytree(birds[1].work_dir, tmp_path / 'run') / 'config.py'
    train_model(config, data_root=create_images(tmp_path / 'new', seed=1))
    checkpoint = Checkpoint(train_model(config, resume=True, epochs=2).checkpoint)
    assert checkpoint.config.train_dataloader.dataset.data_root == str(tmp_path / 'new')


def test_resuming_before_any_checkpoint_keeps_the_initial_weights(birds):
    trained = train_tiny(birds[0], 'run', init_from=birds[1].checkpoint, resume=True)
    assert Checkpoint(trained.checkpoint).meta['epoch'] == 1
    weights = Checkpoint(trained.checkpoint).content['state_dict']
    assert weights['backbone.timm_model.bn1.num_batches_tracked'] == 2  # one step in each run
