"""Runs that diverge, are stopped, are copied or meet in one directory."""

import shutil

import pytest
import torch
from filelock import FileLock
from mmengine.config import Config
from mmengine.hooks import Hook

from fgreg_plugin import UsageError
from fgreg_plugin.checkpoints import Checkpoint
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config

KEEP_BEST = dict(type='CheckpointHook', interval=1, max_keep_ckpts=1)
KEEP_BEST |= dict(save_best='loss/cross_entropy', rule='less')
BEST = 'best_loss_cross_entropy_epoch_{}.pth'
BY_STEPS = {
    'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=8, val_interval=4),
    'default_hooks.checkpoint': KEEP_BEST | dict(by_epoch=False, interval=4),
    'log_processor.by_epoch': False,
    'param_scheduler': None,
}


def create_runner(directory, hook=None, **options):
    options = {'default_hooks.checkpoint': KEEP_BEST, 'model.head.num_classes': 10} | options
    options |= {'model.backbone.widths': (8, 8, 16), 'model.head.in_channels': 16}
    runner = build_runner(make_tiny_config('plain_digits', directory, **options))
    if hook:
        runner.register_hook(hook)
    return runner


def list_checkpoints(directory):
    return {path.name for path in directory.glob('*.pth')}


class NaNInjector(Hook):
    def __init__(self, step):
        self.step = step

    def after_train_iter(self, runner, **_):
        if runner.iter == self.step:
            runner.model.head.fc.bias.data[0] = torch.nan


@pytest.mark.parametrize(
    ('step', 'options', 'detected_step'),
    [(4, {'fast': False}, 6), (4, {'default_hooks.logger.interval': 3}, 7), (7, BY_STEPS, 8)],
    ids=['stock', 'fast', 'just before saving'],
)
def test_nan_stops_the_run_and_keeps_its_checkpoints(step, options, detected_step, tmp_path):
    with pytest.raises(
        UsageError, match=rf'diverged by step {detected_step},.* last good checkpoint'
    ):
        create_runner(tmp_path, NaNInjector(step), **options).train()
    assert len(list_checkpoints(tmp_path)) == 2
    for path in tmp_path.glob('*.pth'):
        assert Checkpoint(path).meta['iter'] == 4


@pytest.mark.parametrize('overflows', [2, 8])
def test_skipped_steps_are_an_error_only_if_they_never_end(overflows, tmp_path):
    scaler = dict(type='AmpOptimWrapper', dtype='float32', loss_scale=dict(enabled=True))
    runner = create_runner(tmp_path, **{f'optim_wrapper.{k}': v for k, v in scaler.items()})
    runner.model.head.loss_module.register_forward_hook(
        lambda module, _, loss: loss * (torch.inf if runner.iter < overflows else 1)
    )
    if overflows == 8:
        with pytest.raises(UsageError, match='NaN or infinite for 8 steps'):
            runner.train()
    else:
        assert all(weight.isfinite().all() for weight in runner.train().parameters())


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ({'state_dict': {'fc': torch.tensor([0, torch.nan])}}, 'has NaN in fc'),
        ({'state_dict': {}, 'meta': None}, 'not a checkpoint'),
        ({'state_dict': [1]}, 'not a checkpoint'),
        ([1], 'not a checkpoint'),
    ],
)
def test_an_invalid_checkpoint_is_rejected(content, message, tmp_path):
    torch.save(content, tmp_path / 'a.pth')
    with pytest.raises(UsageError, match=message):
        Checkpoint(str(tmp_path / 'a.pth'))


class ValidationRecorder(Hook):
    def __init__(self, stop_at=None):
        self.steps, self.stop_at = [], stop_at

    def before_val_epoch(self, runner):
        if runner.iter == self.stop_at:
            raise KeyboardInterrupt
        self.steps.append(runner.iter)


@pytest.mark.parametrize('options', [{}, BY_STEPS], ids=['epochs', 'steps'])
def test_a_resumed_run_repeats_only_a_missed_validation(options, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        create_runner(tmp_path / 'a', ValidationRecorder(stop_at=4), **options).train()
    assert not list(tmp_path.glob('a/best*'))
    with pytest.raises(KeyboardInterrupt):
        create_runner(
            tmp_path / 'a', seen := ValidationRecorder(stop_at=8), resume=True, **options
        ).train()
    assert seen.steps == [4] and list(tmp_path.glob('a/best*'))

    class StopInStepFive(Hook):
        def before_train_iter(self, runner, **_):
            if runner.iter == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_runner(tmp_path / 'b', StopInStepFive(), **options).train()
    create_runner(tmp_path / 'b', seen := ValidationRecorder(), resume=True, **options).train()
    assert seen.steps == [8]


def test_validation_logs_only_its_metrics(tmp_path):
    runner = create_runner(tmp_path, **{'train_cfg.max_epochs': 1})
    runner.train()
    logged, _ = runner.log_processor.get_log_after_epoch(runner, 1, 'val', with_non_scalar=True)
    assert logged.keys() == {'accuracy/top1', 'loss/cross_entropy', 'time', 'data_time'}


def test_resuming_a_copy_removes_nothing_from_the_original(tmp_path):
    class ImprovingMetric(Hook):
        def after_val_epoch(self, runner, metrics):
            metrics['loss/cross_entropy'] = -runner.epoch

    original, copy = tmp_path / 'original', tmp_path / 'copy'
    create_runner(original, ImprovingMetric(), **{'train_cfg.max_epochs': 1}).train()
    shutil.copytree(original, copy)
    (copy / 'last_checkpoint').write_text(str(original / 'deleted.pth'))
    (copy / '.epoch_2.pth.1.partial').touch()
    create_runner(copy, ImprovingMetric(), resume=True).train()
    assert list_checkpoints(original) == {'epoch_1.pth', BEST.format(1)}
    assert list_checkpoints(copy) == {'epoch_2.pth', BEST.format(2)}
    assert not [*copy.glob('before_*'), *copy.glob('.*partial')]


def test_resuming_a_best_checkpoint_continues_the_schedule_and_keeps_a_named_best(tmp_path):
    def train_and_get_last_rates(runner):
        runner.train()
        return [*runner.message_hub.get_scalar('train/lr').data[0][-4:]]

    class KeepFirst(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                shutil.copy(tmp_path / BEST.format(1), tmp_path / 'best_robust.pth')

    whole = train_and_get_last_rates(create_runner(tmp_path, KeepFirst()))
    resumed = create_runner(tmp_path, resume=True, load_from=str(tmp_path / 'best_robust.pth'))
    assert train_and_get_last_rates(resumed) == pytest.approx(whole)
    assert 'best_robust.pth' in list_checkpoints(tmp_path) & list_checkpoints(
        next(tmp_path.glob('before_*'))
    )


def test_a_second_run_in_one_directory_is_rejected_and_changes_nothing(tmp_path):
    create_runner(tmp_path).train()
    before = {path: path.read_bytes() for path in tmp_path.glob('*.p*')}
    with FileLock(tmp_path / '.training.lock'):
        with pytest.raises(UsageError, match='Another run is training'):
            create_runner(tmp_path, **{'randomness.seed': 5}).train()
        assert create_runner(tmp_path, load_from=str(tmp_path / 'epoch_2.pth')).test()
    assert {path: path.read_bytes() for path in tmp_path.glob('*.p*')} == before


def test_runs_of_one_second_share_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr('time.time', lambda: 1e9)
    runners = [create_runner(tmp_path / name) for name in 'aab']
    assert len({runner.log_dir for runner in runners}) == 3
    assert len({id(runner.message_hub) for runner in runners}) == 3


def test_braces_in_a_saved_config_stay_text(tmp_path):
    note = '{{fileDirname}} {{{$HOME:x}}}'
    create_runner(tmp_path, note=note, **{'train_cfg.max_epochs': 1}).train()
    files = [tmp_path / 'plain_digits.py', *tmp_path.glob('*/vis_data/config.py')]
    assert [Config.fromfile(file).note for file in files] == [note, note]


def test_a_directory_is_no_checkpoint(tmp_path):
    with pytest.raises(UsageError, match='is a directory'):
        Checkpoint(str(tmp_path))


def test_data_that_fills_no_batch_is_rejected(tmp_path):
    options = {'train_dataloader.batch_size': 65, 'train_dataloader.drop_last': True}
    with pytest.raises(UsageError, match='64 training images fill no batch of 65'):
        create_runner(tmp_path, **options).train()
