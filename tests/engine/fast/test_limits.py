"""The loops under a device's limits: its memory, its precision, and a container's /dev/shm."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import get_worker_info

from fgreg_plugin.training.experiment import build_runner

from ...helpers import make_tiny_config
from .test_training import OutputRecorder, run_training


def validate_with_batch_limit(batch_limit, directory, fast):
    def check_batch_size(module, inputs):
        if len(inputs[0]) > batch_limit and runner.message_hub.get_info('loop_stage') == 'val':
            raise torch.OutOfMemoryError('out of memory')

    runner = build_runner(make_tiny_config('sps_digits', directory, fast=fast))
    runner.model.backbone.register_forward_pre_hook(check_batch_size)
    runner.register_hook(recorder := OutputRecorder())
    runner.val()
    assert 'val_step' not in vars(runner.model)
    return [sample.to_dict() for sample in recorder.samples]


@pytest.mark.parametrize('fast', [False, True])
def test_out_of_memory_in_evaluation_is_retried_in_smaller_batches(fast, tmp_path):
    expected, actual = (validate_with_batch_limit(limit, tmp_path, fast) for limit in (21, 4))
    assert len(actual) == 21
    torch.testing.assert_close(actual, expected)
    with pytest.raises(torch.OutOfMemoryError):
        validate_with_batch_limit(0, tmp_path, fast)


def reject_worker(results):
    assert get_worker_info() is None, 'a worker would have needed shared memory'
    return results


@pytest.mark.parametrize('fast', [False, True])
def test_small_shared_memory_lowers_num_workers(fast, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: SimpleNamespace(free=16 * 2**20))
    resize = dict(type='RandomResizedCrop', scale=448)
    cfg = make_tiny_config('plain_digits', tmp_path, fast=fast, log_level='WARNING')
    cfg.train_dataloader.update(num_workers=2, persistent_workers=True, timeout=60)
    cfg.train_dataloader.dataset.pipeline.insert(0, resize)
    loader = build_runner(cfg).train_dataloader
    loader.dataset.pipeline.transforms.insert(0, reject_worker)
    assert len(next(iter(loader))['inputs']) == 16
    assert 'num_workers=0 instead of 2' in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="The fault is oneDNN's.")
@pytest.mark.parametrize(('stage_count', 'dtype'), [(3, torch.bfloat16), (5, torch.float32)])
def test_upstream_loop_avoids_bf16_on_narrow_maps(stage_count, dtype, tmp_path):
    options = {
        'model.backbone.widths': (*[8] * (stage_count - 1), 128),
        'model.backbone.depths': (1,) * stage_count,
        'optim_wrapper.type': 'AmpOptimWrapper',
        'optim_wrapper.dtype': 'bfloat16',
        'train_cfg.max_epochs': 1,
    }
    run_training('plain_digits', tmp_path, recorder := OutputRecorder(), fast=False, **options)
    assert recorder.dtypes == {(True, dtype), (False, torch.float32)}
