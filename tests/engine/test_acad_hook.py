"""These run on whatever device MMEngine finds, so on a GPU they check CUDA's AMP and fused SGD."""

import shutil

import pytest
import torch

from fgreg_plugin import UsageError
from fgreg_plugin.training.experiment import build_runner

from ..helpers import build_stock_runner, make_tiny_config
from ..processes import PROCESS_COUNT, run_distributed
from .gradient_oracle import GradientOracle

CLIP = {'optim_wrapper.clip_grad': dict(max_norm=0.01)}
FUSED = {'optim_wrapper.optimizer.fused': True}
BF16 = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'bfloat16'}
# The scale overflows, falls until a step goes through, and then grows until it overflows again.
FP16_OVERFLOW = BF16 | {
    'optim_wrapper.dtype': 'float16',
    'optim_wrapper.loss_scale': dict(
        init_scale=2.0**30, growth_factor=2.0**20, backoff_factor=2.0**-20, growth_interval=2
    ),
}
SETTINGS = {
    'plain': {},
    'fused': FUSED,
    'adamw': {'optim_wrapper.optimizer': dict(_delete_=True, type='AdamW')},
    'clip norm': CLIP,
    'clip value': {'optim_wrapper.clip_grad': dict(type='value', clip_value=1e-4)},
    'accumulation': {'optim_wrapper.accumulative_counts': 2},
    'accumulation, clip': {'optim_wrapper.accumulative_counts': 2} | CLIP,
    'bf16': BF16,
    'fp16': FP16_OVERFLOW,
    'fp16, fused': FP16_OVERFLOW | FUSED,
    'fp16, clip': FP16_OVERFLOW | CLIP,
    'fp16, fused, clip': FP16_OVERFLOW | FUSED | CLIP,
    'compile': {'compile': dict(backend='aot_eager')},
    'compile, clip': {'compile': dict(backend='aot_eager')} | CLIP,
}


def make_oracle_config(work_dir, *hooks, name='acad_digits', **options):
    cfg = make_tiny_config(name, work_dir, **options)
    oracle = dict(
        type='GradientOracle',
        tolerance=2e-2 if 'dtype' in cfg.optim_wrapper or torch.cuda.is_available() else 1e-4,
        accumulation=cfg.optim_wrapper.get('accumulative_counts', 1),
    )
    cfg.custom_hooks = [dict(type='ACADHook'), *hooks, oracle]
    return cfg


def train_with_oracle(cfg):
    runner = build_runner(cfg)
    runner.train()
    return next(hook for hook in runner.hooks if isinstance(hook, GradientOracle))


@pytest.mark.parametrize('setting', SETTINGS)
def test_captured_gradient_matches_the_oracle(setting, tmp_path):
    oracle = train_with_oracle(make_oracle_config(tmp_path, **SETTINGS[setting]))
    assert oracle.checked_count >= 4
    assert (oracle.skipped_count >= 2) if 'fp16' in setting else (oracle.skipped_count == 0)


@pytest.mark.parametrize('update_buffers', [False, True])
def test_gradient_is_captured_under_ema(update_buffers, tmp_path):
    ema = dict(type='EMAHook', momentum=0.1, update_buffers=update_buffers)
    assert train_with_oracle(make_oracle_config(tmp_path, ema)).checked_count == 8


def test_gradient_is_captured_in_the_high_branch_of_sps(tmp_path):
    assert (
        train_with_oracle(
            make_oracle_config(tmp_path, name='sps_digits', **{'model.head.acad': {}})
        ).checked_count
        == 8
    )


@pytest.mark.parametrize('hooks', [[], [dict(type='EMAHook', momentum=0.1, update_buffers=True)]])
def test_history_is_restored_on_resume_and_reset_on_fine_tuning(hooks, tmp_path):
    first = train_with_oracle(make_oracle_config(tmp_path / 'a', *hooks))
    shutil.copytree(tmp_path / 'a', tmp_path / 'b')
    longer = {'resume': True, 'train_cfg.max_epochs': 3}
    resumed = train_with_oracle(make_oracle_config(tmp_path / 'b', *hooks, **longer))
    assert resumed.checked_count == 4
    assert torch.equal(resumed.initial_history[0], first.acad.prev_weight)
    assert torch.equal(resumed.initial_history[1], first.acad.prev_weight_grad)

    tuned = train_with_oracle(
        make_oracle_config(tmp_path / 'c', load_from=str(tmp_path / 'a' / 'epoch_2.pth'))
    )
    assert not tuned.initial_history[1].any()


def check_distributed_gradient(work_dir, options):
    cfg = make_oracle_config(work_dir, launcher='pytorch', **options)
    step_count = 8 // PROCESS_COUNT // cfg.optim_wrapper.get('accumulative_counts', 1)
    assert train_with_oracle(cfg).checked_count == step_count


@pytest.mark.parametrize('options', [{}, SETTINGS['accumulation, clip']], ids=['plain', 'both'])
def test_captured_gradient_is_averaged_over_processes(options, tmp_path):
    run_distributed(check_distributed_gradient, tmp_path, options)


@pytest.mark.parametrize(
    ('name', 'options'), [('acad_digits', {}), ('sps_digits', {'model.head.acad': {}})]
)
def test_training_without_the_hook_shows_the_line_to_add(name, options, tmp_path):
    cfg = make_tiny_config(name, tmp_path, custom_hooks=[], **options)
    cfg.model.head.num_classes = 10
    runner = build_stock_runner(cfg)  # FGRegRunner adds the hook
    with pytest.raises(UsageError, match=r"custom_hooks = \[dict\(type='ACADHook'\)\]"):
        runner.train()
    assert runner.iter <= 1
