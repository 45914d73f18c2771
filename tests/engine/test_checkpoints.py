import shutil
from functools import partial

import pytest
import torch
from mmengine.runner.checkpoint import CheckpointLoader

from fgreg_plugin import UsageError
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config

load_checkpoint = partial(CheckpointLoader.load_checkpoint, map_location='cpu')


@pytest.mark.parametrize('last_checkpoint', ['', None, '/gone/epoch_5.pth'])
def test_resume_ignores_invalid_last_checkpoint_file(last_checkpoint, trained_acad, tmp_path):
    shutil.copy(trained_acad[1], tmp_path)
    if last_checkpoint is not None:
        (tmp_path / 'last_checkpoint').write_text(last_checkpoint)
    runner = build_runner(make_tiny_config('acad_digits', tmp_path, resume=True))
    runner.train()
    assert runner.epoch == 5


def test_new_run_archives_existing_checkpoints(tmp_path):
    build_runner(make_tiny_config('plain_digits', tmp_path)).train()
    original_content = (tmp_path / 'epoch_2.pth').read_bytes()
    build_runner(make_tiny_config('acad_digits', tmp_path)).train()
    assert [path.read_bytes() for path in tmp_path.glob('before_*/epoch_2.pth')] == [
        original_content
    ]


def test_evaluation_rejects_incompatible_checkpoint(trained_acad, tmp_path):
    runner = build_runner(
        make_tiny_config('plain_digits', tmp_path, load_from=str(trained_acad[1]))
    )
    with pytest.raises(UsageError, match='does not fit'):
        runner.test()


def test_fine_tuning_allows_new_head_but_rejects_new_backbone(trained_acad, tmp_path):
    options = {'load_from': str(trained_acad[1]), 'optim_wrapper.optimizer.lr': 0.0}
    model = build_runner(make_tiny_config('sps_digits', tmp_path, **options)).train()
    saved = load_checkpoint(str(trained_acad[1]))['state_dict']['backbone.stem.0.weight']
    assert torch.equal(model.backbone.stem[0].weight.cpu(), saved)
    options['model.backbone.depths'] = (2, 1, 1)
    with pytest.raises(UsageError, match='does not fit'):
        build_runner(make_tiny_config('sps_digits', tmp_path, **options)).train()


def test_resume_archives_other_runs_and_later_epochs(tmp_path):
    for name in ('a', 'b'):
        build_runner(
            make_tiny_config('plain_digits', tmp_path / name, randomness={'seed': 1})
        ).train()
    source = str(tmp_path / 'a' / 'epoch_1.pth')
    for name, archived_names in (('b', {'epoch_1.pth', 'epoch_2.pth'}), ('a', {'epoch_2.pth'})):
        build_runner(
            make_tiny_config('plain_digits', tmp_path / name, resume=True, load_from=source)
        ).train()
        assert {path.name for path in (tmp_path / name).glob('before_*/*')} == archived_names
    with pytest.raises(UsageError, match='would overwrite it'):
        build_runner(make_tiny_config('plain_digits', tmp_path / 'a', load_from=source)).train()


def test_resume_rejects_weights_only_checkpoint(trained_acad, tmp_path):
    torch.save(load_checkpoint(str(trained_acad[1]))['state_dict'], tmp_path / 'weights.pth')
    cfg = make_tiny_config(
        'acad_digits', tmp_path, resume=True, load_from=str(tmp_path / 'weights.pth')
    )
    with pytest.raises(UsageError, match='load_from='):
        build_runner(cfg).train()


@pytest.mark.parametrize(
    'schedule',
    [
        [dict(type='CosineAnnealingLR', convert_to_iter_based=True)],
        [dict(type='LinearLR', by_epoch=False, end=3), dict(type='MultiStepLR', milestones=[1, 3])],
        [dict(type='OneCycleLR', eta_max=0.05, by_epoch=False)],
    ],
    ids=['cosine', 'warm-up and steps', 'one cycle'],
)
def test_resume_with_more_epochs_follows_longer_schedule(schedule, tmp_path):
    def train_and_get_rates(run_name, epochs, **options):
        options |= {'train_cfg.max_epochs': epochs, 'param_scheduler': schedule}
        options['optim_wrapper.paramwise_cfg'] = dict(custom_keys={'backbone': dict(lr_mult=0.1)})
        runner = build_runner(make_tiny_config('plain_digits', tmp_path / run_name, **options))
        runner.train()
        return [*runner.message_hub.get_scalar('train/lr').data[0][-8:]]

    train_and_get_rates('resumed', 2)
    assert train_and_get_rates('resumed', 4, resume=True) == pytest.approx(
        train_and_get_rates('uninterrupted', 4)
    )


@pytest.mark.parametrize(
    ('options', 'name'),
    [
        ({'train_dataloader.batch_size': 32}, 'epoch_1.pth'),
        ({'default_hooks.checkpoint': dict(by_epoch=False, interval=3)}, 'iter_6.pth'),
    ],
    ids=['larger batches', 'in mid-epoch'],
)
def test_resumed_schedule_ends_with_last_epoch(options, name, tmp_path):
    def train_and_get_last_epoch(run_name, **options):
        runner = build_runner(make_tiny_config('plain_digits', tmp_path / run_name, **options))
        runner.train()
        return [runner.iter, *runner.message_hub.get_scalar('train/lr').data[0][-4:]]

    train_and_get_last_epoch('first', **options)
    resumed = train_and_get_last_epoch(
        'second', resume=True, load_from=str(tmp_path / 'first' / name)
    )
    assert resumed == pytest.approx(train_and_get_last_epoch('uninterrupted'))
