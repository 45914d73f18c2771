import json
import os
import runpy
import sys
from pathlib import Path

import mmpretrain
import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import VISBACKENDS
from mmengine.visualization import BaseVisBackend
from mmpretrain.registry import DATASETS
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from fgreg_plugin import UsageError, plot_training
from fgreg_plugin.cli import main
from fgreg_plugin.engine.diagnostics.history import log_scalars, read_history
from fgreg_plugin.evaluation import EraseSalient
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config


def make_runner(name, work_dir, interval=3, **options):
    hook = {'type': 'DiagnosticsHook', 'interval': interval}
    options = {'default_hooks.diagnostics': hook, 'train_dataloader.dataset.indices': 54} | options
    return build_runner(make_tiny_config(name, work_dir, **options))


@pytest.mark.parametrize('name', ['plain_digits', 'acad_digits', 'sps_digits'])
def test_hook_does_not_change_weights_and_run_is_plotted(name, tmp_path):
    logged, unlogged = (
        make_runner(name, tmp_path / str(interval), interval).train().state_dict()
        for interval in (3, 0)
    )
    assert logged.keys() == unlogged.keys()
    assert all(torch.equal(logged[key], unlogged[key]) for key in unlogged)
    history = read_history(tmp_path / '3')
    assert list(history.training['features_std']) == [1, 3, 6, 8]
    assert ('a3' in history.training) == (name == 'acad_digits')
    assert list(history.validation['accuracy/top1']) == [1, 2]
    assert main(['plot', str(tmp_path / '3')]) == 0
    assert Image.open(tmp_path / '3' / 'curves.png').width > 500


@pytest.mark.parametrize('compiled', [False, {'backend': 'eager'}])
def test_logged_statistics_match_last_step(tmp_path, compiled):
    torch.compiler.reset()  # a step compiled by another test would lack the hook
    runner = make_runner('acad_digits', tmp_path, compile=compiled, **{'train_cfg.max_epochs': 1})
    acad, inputs = runner.model.head.classifier, {}
    acad.register_forward_pre_hook(lambda m, x: inputs.update({m.training: x[0].detach()}))
    runner.train()
    last = {name: curve[4] for name, curve in read_history(tmp_path).training.items()}
    features = inputs[True]
    assert len(features) == 6  # the short last batch, after full ones
    rates = (0.6 * acad.train().compute_attention(features) + 0.2).detach().numpy()
    expected = {
        'features_mean': features.mean(),
        'features_std': features.numpy().std(),
        'weight_std': acad.fc.weight.detach().numpy().std(),
        'a2': acad.alpha['W'].detach(),
        'drop_mean': rates.mean(),
        'drop_p25': np.percentile(rates, 25, method='lower'),
        'drop_p100': rates.max(),
    }
    for name, value in expected.items():
        assert last[name] == pytest.approx(float(value), rel=1e-5), name
    assert len(acad._forward_pre_hooks) == 1


class ReadCounter(TorchFunctionMode, Hook):
    """Count the device-to-host reads in each step."""

    priority = 'HIGHEST'

    def __init__(self):
        self.counts = [0]

    def before_train_iter(self, *args, **kwargs):
        self.counts.append(0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ('item', 'tolist', 'numpy', 'cpu', '__float__', '__bool__', '__int__')
        self.counts[-1] += function.__name__ in names
        return function(*args, **kwargs or {})


def test_only_logged_steps_synchronize_device(tmp_path):
    counts = []
    for interval in (3, 0):
        runner = make_runner('acad_digits', tmp_path / str(interval), interval)
        with ReadCounter() as counter:
            runner.register_hook(counter)
            runner.train()
        counts.append(counter.counts[1:])
    assert (np.flatnonzero(np.subtract(*counts)) + 1).tolist() == [1, 3, 6, 8]


def write_log(work_dir, timestamp, *records, end=''):
    path = work_dir / timestamp / 'vis_data' / 'scalars.json'
    path.parent.mkdir(parents=True)
    path.write_text(''.join(json.dumps(record) + '\n' for record in records) + end)


def make_epoch_records(number, value):
    step = {'epoch': number, 'iter': 10 * number, 'step': 10 * number}
    return {'train/loss': value, **step}, {'val/accuracy': value, 'step': number}


def test_resume_continues_curves_and_restart_replaces_them(tmp_path):
    write_log(
        tmp_path,
        '1',
        *make_epoch_records(1, 1),
        *make_epoch_records(2, 1),
        *make_epoch_records(3, 1),
        end='{"loss": 0.',
    )
    write_log(tmp_path, '2', *make_epoch_records(2, 2))
    write_log(tmp_path, '3', {'val/accuracy': 9, 'step': 0})  # validation alone
    history = read_history(tmp_path)
    assert history.training['loss'] == {10: 1, 20: 2}
    assert history.validation['accuracy'] == {1: 1, 2: 2}
    write_log(tmp_path, '4', *make_epoch_records(1, 4))
    assert read_history(tmp_path).validation['accuracy'] == {1: 4}


def test_missing_or_damaged_log_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match='no training log'):
        read_history(tmp_path)
    write_log(tmp_path, '1', *make_epoch_records(1, 1), end='[]\n')
    with pytest.raises(UsageError, match=r'scalars\.json:3'):
        read_history(tmp_path)


def test_erasure_gives_same_weights_with_and_without_fast_path(trained_acad, tmp_path):
    def train_weights(name, region, fast):
        erase = [{'type': 'EraseSalient', 'checkpoint': str(trained_acad[1]), 'region': region}]
        options = {
            'train_dataloader.dataset.pipeline': [*erase, {'type': 'PackInputs'}],
            'fast': fast and {'bf16': False},
        }
        return make_runner('plain_digits', tmp_path / name, **options).train().head.fc.weight

    default = train_weights('default', 'most', False)
    assert torch.allclose(default, train_weights('fast', 'most', True), atol=1e-4)
    assert not torch.allclose(default, train_weights('second', 'second', True), atol=1e-3)


def test_erasure_rejects_checkpoint_with_other_classes(trained_acad, tmp_path):
    erase = {'type': 'EraseSalient', 'checkpoint': str(trained_acad[1])}
    options = {
        'train_dataloader.dataset.pipeline': [erase, {'type': 'PackInputs'}],
        'train_dataloader.dataset.metainfo': {'classes': [*'1023456789']},
    }
    with pytest.raises(UsageError, match=r"label 0 is '1' in the training data.*epoch_5\.pth"):
        make_runner('plain_digits', tmp_path, **options).train()


def test_erasure_runs_in_forked_workers_that_cannot_use_autograd(trained_acad, monkeypatch):
    """On a machine with an accelerator, torch refuses any backward pass after a fork."""
    parent_id, run_backward = os.getpid(), torch.autograd._engine_run_backward

    def run_backward_unless_forked(*args, **kwargs):
        if os.getpid() != parent_id:
            raise RuntimeError("Unable to handle autograd's threading")
        return run_backward(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, '_engine_run_backward', run_backward_unless_forked)
    pipeline = [EraseSalient(str(trained_acad[1])), lambda results: results['img']]
    dataset = DATASETS.build(dict(type='Digits', split='train', indices=3, pipeline=pipeline))
    expected = np.stack([dataset[index] for index in range(3)])
    (actual,) = DataLoader(dataset, 3, num_workers=1, multiprocessing_context='fork')
    assert np.array_equal(actual, expected)


@VISBACKENDS.register_module(force=True)
class RecordingBackend(BaseVisBackend):
    experiment = None

    def _init_env(self):
        pass

    def add_scalars(self, scalar_dict, step=0, *args, **kwargs):
        self.__dict__.setdefault('records', []).append((step, scalar_dict))


def test_analyze_logs_plots_scalars_and_other_backends_get_diagnostics(tmp_path, monkeypatch):
    backends = [{'type': 'LocalVisBackend'}, {'type': 'RecordingBackend'}]
    runner = make_runner('acad_digits', tmp_path, **{'visualizer.vis_backends': backends})
    runner.train()
    records = runner.visualizer.get_backend('RecordingBackend').records
    assert [step for step, scalars in records if 'diagnostics/a1' in scalars] == [1, 3, 6, 8]
    log_scalars(runner, {'probe/pgd': 7.0}, step=2)
    assert read_history(tmp_path).validation['probe/pgd'] == {2: 7}

    script = Path(mmpretrain.__file__).parent / '.mim/tools/analysis_tools/analyze_logs.py'
    (log,), output = tmp_path.glob('*/vis_data/scalars.json'), tmp_path / 'curve.png'
    arguments = ['plot_curve', log, '--keys', 'accuracy/top1', 'loss', '--out', output]
    monkeypatch.setattr(sys, 'argv', ['analyze_logs.py', *map(str, arguments)])
    runpy.run_path(str(script), run_name='__main__')
    assert Image.open(output).width > 100


def test_plot_replaces_only_its_own_output(tmp_path):
    write_log(tmp_path, '1', *make_epoch_records(1, 5))
    for _ in range(2):
        path, history = plot_training(tmp_path, tmp_path / 'curves.svg')
    assert history.validation['accuracy'] == {1: 5} and b'<svg' in path.read_bytes()
    path.write_text('edited')
    with pytest.raises(UsageError, match='`output_path`'):
        plot_training(tmp_path, path)
    assert path.read_text() == 'edited'
