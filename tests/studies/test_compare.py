import csv
import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image

from fgreg_plugin import UsageError, compare_methods
from fgreg_plugin.cli import main
from fgreg_plugin.studies import execution
from fgreg_plugin.training.experiment import build_runner

from ..helpers import ROOT, make_tiny_config


@HOOKS.register_module(force=True)
class FaultHook(Hook):
    """Exit or hang in the second epoch, if the FAULT environment variable is set."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 6 and (action := os.environ.get('FAULT')):
            if action == 'exit':
                os._exit(1)
            with open(action, 'w'):
                time.sleep(600)


FAULT_OPTIONS = {
    'custom_imports.imports': ['fgreg_plugin', __name__],
    'custom_hooks': [dict(type='ACADHook'), dict(type='FaultHook')],
}


def write_config(path, name='plain_digits', **options):
    cfg = make_tiny_config(name, 'unused', **options)
    cfg.test_evaluator = [*cfg.val_evaluator, dict(type='Robustness', eps=0.1, max_images=4)]
    cfg.dump(path)
    return path


def make_arguments(directory, *rest):
    return ['compare', *map(str, (*rest, '--work-dir', directory, '--out', directory))]


def read_table(directory):
    with (directory / 'tables.csv').open(encoding='utf-8-sig') as file:
        return {(row['method'], row['figure']): row for row in csv.DictReader(file)}


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob('runs/*/*/result.json')}


def test_killed_study_keeps_finished_runs_and_gives_same_table(tmp_path, capsys):
    plain = write_config(tmp_path / 'plain.py')
    no_optimizer = {'default_hooks.checkpoint.save_optimizer': False}
    acad = write_config(tmp_path / 'acad.py', 'acad_digits', **FAULT_OPTIONS, **no_optimizer)
    options = (plain, acad, '--seeds', 2, '--last-epochs', 2, '--no-robustness')
    killed, uninterrupted, marker = (
        tmp_path / 'killed',
        tmp_path / 'uninterrupted',
        tmp_path / 'marker',
    )
    with subprocess.Popen(
        [sys.executable, '-m', 'fgreg_plugin', *make_arguments(killed, *options)],
        env=os.environ | {'FAULT': str(marker), 'PYTHONPATH': str(ROOT)},
    ) as process:
        while not marker.exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    mtimes = get_result_mtimes(killed)
    assert len(mtimes) == 1 and 'unfinished' in (killed / 'tables.md').read_text('utf-8')

    assert main(make_arguments(killed, *options)) == 0
    assert '1 finished, 1 interrupted, 2 new' in capsys.readouterr().out
    assert get_result_mtimes(killed).items() > mtimes.items()
    assert not list(killed.glob('runs/*/*/before_*'))  # a restarted run would leave one
    assert main(make_arguments(uninterrupted, *options)) == 0
    tables = [
        {key: row for key, row in read_table(directory).items() if 'time' not in key[1]}
        for directory in (killed, uninterrupted)
    ]
    assert tables[0] == tables[1] and tables[0]['acad', 'Accuracy']['seeds'] == '2'
    losses = [
        [json.loads(path.read_text())['figures']['loss/cross_entropy'] for path in sorted(paths)]
        for paths in map(get_result_mtimes, (killed, uninterrupted))
    ]
    assert losses[0] == losses[1] and len(set(losses[0])) == 4


def test_results_match_manual_run_and_finished_runs_are_reused(tmp_path, capsys):
    first, work = write_config(tmp_path / 'first.py'), tmp_path / 'work'
    assert (
        main(make_arguments(work, first, '--seeds', 1, '--last-epochs', 2, '--no-robustness')) == 0
    )
    runner = build_runner(make_tiny_config('plain_digits', tmp_path / 'manual'))
    model = runner.train()
    (result,), history = get_result_mtimes(work), runner.message_hub.get_scalar
    stored = json.loads(result.read_text())['figures']
    assert stored['accuracy/top1'] == pytest.approx(history('val/accuracy/top1').mean(2))
    assert stored['parameters'] == sum(parameter.numel() for parameter in model.parameters())
    blocks = [(8, 8, 64), (8, 32, 16), (32, 128, 4)]
    convolutions = sum((9 * a * b + 9 * b * b + a * b * (a != b)) * area for a, b, area in blocks)
    assert stored['multiply_adds'] == 9 * 8 * 64 + convolutions + 128 * 10

    before, renamed = (
        get_result_mtimes(work),
        write_config(tmp_path / 'renamed.py', log_level='INFO'),
    )
    assert main(make_arguments(work, renamed, '--seeds', 1, '--last-epochs', 2)) == 0
    assert get_result_mtimes(work) == before
    table = {name: row['mean'] for (_, name), row in read_table(work).items()}
    assert float(table['Reliable']) <= min(float(table['PGD']), float(table['FGSM']))
    assert table['JSMA'] and table['NewtonFool']
    assert '4 test images were attacked' in capsys.readouterr().out

    write_config(first, **{'optim_wrapper.optimizer.lr': 0.5})
    assert main(make_arguments(work, first, '--seeds', 1, '--last-epochs', 2, '--dry-run')) == 0
    assert '1 config changed' in capsys.readouterr().out

    for text, message in (('{"format_version": 2}', 'has format 2'), ('{"form', 'is damaged')):
        result.write_text(text)
        assert main(make_arguments(work, renamed, '--seeds', 1, '--last-epochs', 2)) == 2
        assert message in capsys.readouterr().err


def test_changed_data_is_rejected_and_changed_attacks_do_not_retrain(cub_root, tmp_path, capsys):
    pipeline = [
        dict(type='LoadImageFromFile', color_type='grayscale'),
        dict(type='Resize', scale=8),
        dict(type='PackInputs'),
    ]
    dataset = dict(_delete_=True, type='CUBBirds', data_root=str(cub_root), pipeline=pipeline)
    options = {
        f'{stage}_dataloader.dataset': dataset | dict(split=split, serialize_data=False)
        for stage, split in (('train', 'train'), ('val', 'test'), ('test', 'test'))
    }
    config = write_config(tmp_path / 'birds.py', **options)
    command = make_arguments(tmp_path / 'work', config, '--seeds', 1, '--no-robustness')
    assert main(command) == 0
    mtimes = get_result_mtimes(tmp_path / 'work')
    config.write_text(config.read_text().replace('eps=0.1', 'eps=0.2'))
    os.utime(cub_root / 'images' / 'a folder' / '1.jpg', (0, 0))
    assert main(command) == 0

    labels = cub_root / 'image_class_labels.txt'
    labels.write_text(labels.read_text().replace('1 2', '1 3', 1))
    assert main(command) == 2
    assert 'have changed since it was trained' in capsys.readouterr().err
    labels.unlink()
    assert main(command) == 0
    assert get_result_mtimes(tmp_path / 'work') == mtimes


def test_study_continues_after_error_and_dead_worker(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv('FAULT', 'exit')
    crashing = write_config(
        tmp_path / 'crashing.py', **FAULT_OPTIONS, **{'default_hooks.checkpoint': None}
    )
    invalid = write_config(tmp_path / 'invalid.py', **{'model.head.num_classes': 3})
    valid = write_config(
        tmp_path / 'valid.py', 'sps_digits', val_evaluator=[{'type': 'BranchAccuracy'}]
    )
    options = ('--seeds', 1, '--no-robustness')
    assert main(make_arguments(tmp_path, crashing, valid, *options, '--jobs', 2)) == 2
    assert 'crashing, seed 0: FAILED: BrokenProcessPool' in capsys.readouterr().out
    assert list(tmp_path.glob('runs/crashing-*/seed0/epoch_1.pth'))
    monkeypatch.delenv('FAULT')
    assert main(make_arguments(tmp_path, invalid, crashing, valid, *options)) == 2
    assert '1 of 3 runs failed' in capsys.readouterr().err
    assert [
        read_table(tmp_path)[name, 'Accuracy']['seeds'] for name in ('invalid', 'crashing', 'valid')
    ] == ['0', '1', '1']
    assert 'Failed: invalid, seed 0.' in (tmp_path / 'tables.md').read_text('utf-8')
    (error,) = tmp_path.glob('runs/*/*/error.txt')
    assert 'num_classes' in error.read_text()


@pytest.mark.parametrize(
    ('command_line', 'message'),
    [
        ('acad_table1', 'only acad_table2, '),
        ('acad plain_digits', 'either configs or one study'),
        ('plain_digits --reduced', 'are for a study'),
        ('plain_digits --seeds 0', '--seeds.*at least 1'),
        ('plain_digits --last-epochs 11', 'under 11 epochs'),
        ('plain_digits --cfg-options randomness.seed=1', 'Use --seeds'),
        ('sps_table5 --data-root .', 'ambiguous for GTOS, MIT67.*--settings'),
        ('sps_table5 --settings r50_cub', 'only r50_mit67, '),
        ('plain_digits --eps 8', 'eps.*8/255'),
        ('acad_table4 --no-robustness --methods plain', 'exclude every table'),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(command_line, message, tmp_path, capsys):
    assert main(make_arguments(tmp_path, *command_line.split())) == 2
    assert re.search(message, capsys.readouterr().err) and not list(tmp_path.iterdir())


def test_api_reports_progress_applies_eps_and_preserves_process_state(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(execution, 'PROGRESS_INTERVAL', 0.02)
    config = write_config(tmp_path / 'plain.py')

    def take_snapshot():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return generators, list(logging.root.handlers), logging.root.level

    options = dict(work_dir=tmp_path, seeds=1, eps='1/255', protocol='reliable', max_images=2)
    before, result = take_snapshot(), compare_methods(config, **options)
    assert take_snapshot() == before and not result.failures
    assert re.search(
        r'seed 0: training\n.*seed 0: attacking for \d+ s', capsys.readouterr().err, re.S
    )
    assert result.runs[0].read_results()['robustness/budget'] == 'Linf 1/255'
    assert (
        result.get_cell('plain', 'reliable').values and not result.get_cell('plain', 'pgd').values
    )
    assert (result.output_directory / 'tables.md').is_file()
    assert compare_methods([config], **options).get_cell('plain') == result.get_cell('plain')
    assert 'training' not in capsys.readouterr().err
    with pytest.raises(UsageError, match='`seeds` must be a positive integer, got 0'):
        compare_methods(config, seeds=0)


def test_early_stopping_tests_the_last_trained_epochs(tmp_path):
    hook = dict(type='EarlyStoppingHook', monitor='accuracy/top1', stopping_threshold=0)
    options = {'custom_hooks': [hook], 'train_cfg.max_epochs': 5, 'train_cfg.val_interval': 2}
    config = write_config(tmp_path / 'early.py', **options)
    result = compare_methods(config, work_dir=tmp_path, seeds=1, last_epochs=3, robustness=False)
    assert not result.failures and len(result.get_cell('early').values) == 1
    assert [path.name for path in result.runs[0].directory.glob('*.pth')] == ['epoch_2.pth']


@HOOKS.register_module(force=True)
class SwallowedInterruptHook(Hook):
    def before_run(self, runner):
        with suppress(BaseException):  # as MMEngine's bare `except` clauses do
            signal.raise_signal(signal.SIGINT)


def test_swallowed_sigint_exits_with_130_before_next_run(tmp_path):
    config = write_config(tmp_path / 'a.py', custom_hooks=[dict(type='SwallowedInterruptHook')])
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(make_arguments(tmp_path, config, '--seeds', 2, '--no-robustness')) == 130
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert [path.name for path in tmp_path.glob('runs/*/*')] == ['seed0']
    assert not get_result_mtimes(tmp_path)


def test_study_of_a_runs_config_keeps_its_split_and_does_not_write_it(tmp_path):
    generator, split_path = np.random.default_rng(0), tmp_path / 'run' / 'split.json'

    def add_images(indices):
        for index in indices:
            (directory := tmp_path / 'data' / 'ab'[index % 2]).mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(0, 256, (8, 8), np.uint8)
            Image.fromarray(pixels).save(directory / f'{index}.png')

    add_images(range(20))
    pipeline = [dict(type='LoadImageFromFile', color_type='grayscale'), dict(type='PackInputs')]
    dataset = dict(type='LabelledImages', data_root=f'{tmp_path}/data', pipeline=pipeline)
    dataset |= dict(_delete_=True, split_file=str(split_path), serialize_data=False)
    options = {f'{s}_dataloader.dataset': dataset | {'split': s} for s in ('train', 'val', 'test')}
    cfg = make_tiny_config('plain_digits', split_path.parent, **options)
    cfg.dump(tmp_path / 'own.py')
    build_runner(cfg).train()
    split = split_path.read_bytes()
    add_images(range(20, 30))
    result = compare_methods(tmp_path / 'own.py', work_dir=tmp_path, seeds=1, robustness=False)
    assert result.runs[0].read_results()['images'] == 4
    assert result.runs[0].cfg.train_dataloader.dataset.split_file == str(split_path)  # as hashed
    assert split_path.read_bytes() == split
