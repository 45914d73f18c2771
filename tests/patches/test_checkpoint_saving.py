import os
from functools import partial
from itertools import count
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import mmpretrain
import numpy as np
import pytest
import torch
from mmengine.logging import MessageHub
from mmengine.runner.checkpoint import CheckpointLoader

from fgreg_plugin.training.experiment import build_runner

from ..helpers import build_stock_runner, make_tiny_config

load_checkpoint = partial(CheckpointLoader.load_checkpoint, map_location='cpu')


def test_upstream_runner_resumes_with_log_history(tmp_path):
    options = {'model.head.num_classes': 10}
    first_runner = build_stock_runner(make_tiny_config('acad_digits', tmp_path, **options))
    first_runner.train()
    metadata = load_checkpoint(str(tmp_path / 'epoch_2.pth'))['meta']
    assert metadata['dataset_meta']['classes'] == (*'0123456789',)
    options |= {'resume': True, 'train_cfg.max_epochs': 3}
    runner = build_stock_runner(make_tiny_config('acad_digits', tmp_path, **options))
    runner.train()
    losses = runner.message_hub.get_scalar('train/loss').data[0]
    assert len(losses) == 12
    assert [*losses[:8]] == [*first_runner.message_hub.get_scalar('train/loss').data[0]]


def test_checkpoint_loads_without_patches_and_can_be_published(tmp_path):
    options = {'param_scheduler': [dict(type='OneCycleLR', eta_max=0.05, by_epoch=False)]}
    runner = build_runner(make_tiny_config('acad_digits', tmp_path, **options))
    runner.message_hub.update_info('score', np.float64(0.5))
    runner.train()
    path = tmp_path / 'epoch_2.pth'
    checkpoint = torch.load(path, weights_only=True)
    message_hub = MessageHub('unpatched')
    message_hub.load_state_dict(checkpoint['message_hub'])
    assert message_hub.get_info('iter') == 7 and message_hub.get_info('score') == 0.5

    script = Path(mmpretrain.__file__).parent / '.mim/tools/model_converters/publish_model.py'
    arguments = SimpleNamespace(dataset_type=None, no_ema=False)
    run_path(str(script))['process_checkpoint'](path, str(tmp_path / 'public.pth'), arguments)
    (published_path,) = tmp_path.glob('public_*.pth')
    published = load_checkpoint(str(published_path))
    torch.testing.assert_close(published['state_dict'], checkpoint['state_dict'])


@pytest.mark.parametrize('failing_write', range(1, 6))
def test_failed_write_keeps_last_and_best_checkpoints(failing_write, tmp_path, monkeypatch):
    """Each epoch writes the last checkpoint, a new best one, and then the last one again."""
    hook = dict(max_keep_ckpts=1, save_best='loss/cross_entropy', rule='less')
    hook |= dict(type='CheckpointHook', interval=1)
    cfg = make_tiny_config('plain_digits', tmp_path, **{'default_hooks.checkpoint': hook})
    write_indices = count()
    fsync = os.fsync

    def simulate_full_disk(descriptor):
        is_checkpoint = any(tmp_path.glob('.*.pth.*.partial'))
        if is_checkpoint and next(write_indices) == failing_write:
            os.ftruncate(descriptor, 100)
            raise OSError('No space left on device')
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, 'fsync', simulate_full_disk)
        with pytest.raises(OSError, match='No space'):
            build_runner(cfg).train()
    assert list(tmp_path.glob('epoch_*'))
    assert any(tmp_path.glob('best_*')) == (failing_write > 1)
    assert all('state_dict' in load_checkpoint(str(path)) for path in tmp_path.glob('*.pth'))
    assert not list(tmp_path.glob('.*partial'))

    cfg.merge_from_dict({'resume': True, 'train_cfg.max_epochs': 3})
    build_runner(cfg).train()
    assert [path.name for path in tmp_path.glob('epoch_*')] == ['epoch_3.pth']
