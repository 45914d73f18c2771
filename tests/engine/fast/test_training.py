"""Upstream MMPretrain is the oracle. These run on whatever device MMEngine finds."""

import pytest
import torch
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, ValLoop
from mmpretrain.models import LinearClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch.utils._python_dispatch import TorchDispatchMode

from fgreg_plugin import UsageError
from fgreg_plugin.engine.fast import FastTestLoop, FastTrainLoop, FastValLoop
from fgreg_plugin.models import CompactResNet
from fgreg_plugin.training.experiment import build_runner

from ...helpers import make_tiny_config
from ...processes import PROCESS_COUNT, run_distributed
from . import hooks  # noqa: F401

FP32 = {'bf16': False}
TOLERANCE = dict(rtol=1e-3, atol=2e-3 if torch.cuda.is_available() else 5e-5)  # TF32 convolutions
ADAMW = {
    'optim_wrapper.optimizer': dict(
        _delete_=True, type='AdamW', lr=1e-3, eps=1e-3, weight_decay=0.05
    )
}
GROUPS = {
    'optim_wrapper.paramwise_cfg': dict(norm_decay_mult=0, custom_keys={'stem': {'lr_mult': 0.1}})
}
SMOOTH = {'model.head.loss': dict(type='LabelSmoothLoss', label_smooth_val=0.1, mode='original')}
MIX = {
    'model.train_cfg': dict(
        augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]
    ),
    'model.head.loss': dict(type='CrossEntropyLoss', use_soft=True),
}
# In fp32, with a loss scale at which the first step overflows.
OVERFLOWING = {
    'optim_wrapper.type': 'AmpOptimWrapper',
    'optim_wrapper.dtype': 'float32',
    'optim_wrapper.loss_scale': dict(enabled=True, init_scale=2.0**127, backoff_factor=2.0**-100),
}
CLIP = {'optim_wrapper.clip_grad': dict(max_norm=0.5)}
CROP_AND_FLIP = [dict(type='RandomCrop', crop_size=8, padding=1), dict(type='RandomFlip', prob=0.5)]


def run_training(name, work_dir, *extra_hooks, fast=FP32, **options):
    options = {'train_dataloader.dataset.indices': 40, 'fast': fast} | options
    cfg = make_tiny_config(name, work_dir, **options)
    cfg.custom_hooks = [dict(type=hook) for hook in ('ACADHook', 'RecordIndicesHook')]
    runner = build_runner(cfg)
    for hook in extra_hooks:
        runner.register_hook(hook)
    runner.train()
    return runner


def load_indices(runner):
    return torch.load(f'{runner.work_dir}/rank0.pt')[0]


def get_logged_scalars(runner):
    scalars = runner.message_hub.log_scalars
    return {key: torch.tensor(log.data[0]) for key, log in scalars.items() if 'time' not in key}


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('plain_digits', GROUPS | SMOOTH),
        ('plain_digits', ADAMW | GROUPS | MIX),
        ('acad_digits', OVERFLOWING),
        ('plain_digits', {'model.backbone.widths': (4, 32, 128)}),  # would crash oneDNN
        ('acad_digits', CLIP | {'optim_wrapper.accumulative_counts': 2}),
        ('sps_digits', {'model.head.acad': {}, 'optim_wrapper.optimizer.nesterov': True}),
        ('sps_digits', MIX | {'train_dataloader.drop_last': True}),
    ],
)
def test_fast_loop_matches_upstream_weights_indices_and_log(name, options, tmp_path):
    upstream, fast = (
        run_training(
            name,
            tmp_path / str(bool(setting)),
            dict(type='SeedEachStepHook'),
            fast=setting,
            **options,
        )
        for setting in (False, FP32)
    )
    assert (type(upstream.train_loop), type(fast.train_loop)) == (
        EpochBasedTrainLoop,
        FastTrainLoop,
    )
    assert load_indices(fast) == load_indices(upstream)
    torch.testing.assert_close(fast.model.state_dict(), upstream.model.state_dict(), **TOLERANCE)
    torch.testing.assert_close(get_logged_scalars(fast), get_logged_scalars(upstream), **TOLERANCE)
    saved = [torch.load(f'{r.work_dir}/epoch_2.pth', weights_only=False) for r in (upstream, fast)]
    groups = [[g.keys() for g in state['optimizer']['param_groups']] for state in saved]
    assert groups[0] == groups[1]
    assert not any(group.get('fused') for group in saved[1]['optimizer']['param_groups'])
    tensors = [saved[1]['state_dict'], *saved[1]['optimizer']['state'].values()]
    assert all(tensor.is_contiguous() for group in tensors for tensor in group.values())


@pytest.mark.parametrize(
    ('name', 'transforms', 'options'),
    [
        ('acad_digits', CROP_AND_FLIP, {'randomness.seed': None}),
        ('sps_digits', CROP_AND_FLIP, MIX | ADAMW),
        ('plain_digits', [dict(type='RandomResizedCrop', scale=8)], {}),
        (
            'acad_digits',
            [dict(type='RandomResizedCrop', scale=8)],
            {'train_dataloader.num_workers': 2, 'train_dataloader.persistent_workers': True},
        ),
    ],
)
def test_resumed_run_equals_uninterrupted_run(name, transforms, options, tmp_path):
    options = options | {
        'train_dataloader.dataset.pipeline': [*transforms, dict(type='PackInputs')]
    }
    uninterrupted = run_training(name, tmp_path / 'a', **options)
    first_epoch = str(tmp_path / 'a' / 'epoch_1.pth')
    resumed = run_training(name, tmp_path / 'b', resume=True, load_from=first_epoch, **options)
    assert load_indices(resumed) == load_indices(uninterrupted)[3:]
    tolerance = TOLERANCE if torch.cuda.is_available() else dict(rtol=0, atol=0)
    torch.testing.assert_close(
        resumed.model.state_dict(), uninterrupted.model.state_dict(), **tolerance
    )


@pytest.mark.parametrize('optimizer', [{}, ADAMW], ids=['sgd', 'adamw'])
def test_checkpoints_resume_across_loops(optimizer, tmp_path):
    seeded = dict(type='SeedEachStepHook')
    for first, second in ((False, FP32), (FP32, False)):
        directory = tmp_path / str(bool(first))
        uninterrupted = run_training(
            'acad_digits', directory / 'a', seeded, fast=first, **optimizer
        )
        resume = optimizer | {'resume': True, 'load_from': str(directory / 'a' / 'epoch_1.pth')}
        resumed = run_training('acad_digits', directory / 'b', seeded, fast=second, **resume)
        torch.testing.assert_close(
            resumed.model.state_dict(), uninterrupted.model.state_dict(), **TOLERANCE
        )


def train_distributed_variants(directory):
    seeded = dict(type='SeedEachStepHook')
    augmented = {'train_dataloader.dataset.pipeline': [*CROP_AND_FLIP, dict(type='PackInputs')]}
    resume = {'resume': True, 'load_from': str(directory / 'uninterrupted' / 'epoch_1.pth')}
    common = {'launcher': 'pytorch', 'train_dataloader.dataset.indices': 75}
    for name, extra_hooks, options in (
        ('upstream', [seeded], {'fast': False}),
        ('fast', [seeded], {}),
        ('uninterrupted', [], augmented),
        ('resumed', [], augmented | resume),
    ):
        run_training('acad_digits', directory / name, *extra_hooks, **common | options)
        dist.barrier()


def test_distributed_training_matches_upstream_and_resumes(tmp_path):
    run_distributed(train_distributed_variants, tmp_path)
    for rank in range(PROCESS_COUNT):
        upstream, fast, uninterrupted, resumed = (
            torch.load(tmp_path / name / f'rank{rank}.pt')
            for name in ('upstream', 'fast', 'uninterrupted', 'resumed')
        )
        assert fast[0] == upstream[0] == uninterrupted[0]
        assert resumed[0] == uninterrupted[0][len(uninterrupted[0]) // 2 :]
        torch.testing.assert_close(fast[1], upstream[1], **TOLERANCE)
        torch.testing.assert_close(resumed[1], uninterrupted[1], **TOLERANCE)


class OperatorRecorder(TorchDispatchMode, Hook):
    """Records the operators of the second step, from the end of the first."""

    priority = 'LOWEST'

    def __init__(self):
        super().__init__()
        self.operators = []

    @staticmethod
    def set_sync_debug_mode(mode):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode(mode)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator.__name__)
        return operator(*args, **kwargs or {})

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 0:
            self.__enter__()
            self.set_sync_debug_mode('error')
        elif runner.iter == 1:
            self.set_sync_debug_mode('default')
            self.__exit__(None, None, None)
            self.keys = set(data_batch)


@pytest.mark.parametrize(('name', 'options'), [('acad_digits', CLIP | SMOOTH), ('sps_digits', {})])
def test_step_neither_synchronizes_nor_builds_data_samples(name, options, tmp_path):
    pipeline = {'train_dataloader.dataset.pipeline': [*CROP_AND_FLIP, dict(type='PackInputs')]}
    runner = build_runner(make_tiny_config(name, tmp_path, **options | pipeline))
    runner.register_hook(recorder := OperatorRecorder())
    runner.train()
    names = {operator.split('.')[0] for operator in recorder.operators}
    assert '_fused_sgd_' in names
    assert not names & {'_local_scalar_dense', 'item', 'equal', 'nonzero', 'is_nonzero'}
    assert 'data_samples' not in recorder.keys


@pytest.mark.parametrize('name', ['acad_digits', 'sps_digits'])
def test_step_compiles_to_one_graph_and_matches_eager(name, tmp_path):
    torch.compiler.reset()
    seeded = dict(type='SeedEachStepHook')
    eager = run_training(name, tmp_path / 'a', seeded)
    with torch._dynamo.config.patch(error_on_recompile=True):
        options = dict(backend='aot_eager', fullgraph=True)
        compiled = run_training(name, tmp_path / 'b', seeded, compile=options)
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict(), **TOLERANCE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason='CUDA graphs need a GPU')
@pytest.mark.parametrize('name', ['acad_digits', 'sps_digits'])
def test_cuda_graphs_learn(name, tmp_path):
    options = {'train_dataloader.dataset.indices': 1280, 'train_cfg.max_epochs': 5}
    runner = run_training(
        name, tmp_path, fast={'bf16': None}, compile=dict(mode='reduce-overhead'), **options
    )
    assert runner.val()['accuracy/top1'] > 70


class OutputRecorder(Hook):
    def __init__(self):
        self.samples, self.dtypes = [], set()

    def before_run(self, runner):
        runner.model.backbone.stem[0].register_forward_hook(
            lambda module, _, output: self.dtypes.add((module.training, output.dtype))
        )

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.samples += outputs


@pytest.mark.parametrize('name', ['acad_digits', 'sps_digits'])
def test_evaluation_after_bf16_training_matches_upstream_fp32(name, tmp_path):
    options = {'train_cfg.max_epochs': 1}
    fast = run_training(
        name, tmp_path, recorder := OutputRecorder(), fast={'bf16': True}, **options
    )
    assert recorder.dtypes == {(True, torch.bfloat16), (False, torch.float32)}
    assert (type(fast.val_loop), type(fast.test_loop)) == (FastValLoop, FastTestLoop)
    upstream = build_runner(
        make_tiny_config(name, tmp_path, fast=False, load_from=f'{tmp_path}/epoch_1.pth')
    )
    upstream.register_hook(expected := OutputRecorder())
    assert fast.test() == pytest.approx(upstream.val(), rel=1e-3)
    assert all(
        sample.pred_score.untyped_storage().nbytes() == 10 * 4 for sample in recorder.samples
    )
    assert len(recorder.samples) == len(expected.samples) == 21
    for sample, expected_sample in zip(recorder.samples, expected.samples):
        assert isinstance(sample, DataSample)
        assert (sample.sample_idx, sample.gt_label) == (
            expected_sample.sample_idx,
            expected_sample.gt_label.cpu(),
        )
        assert sample.get('branch_labels') == expected_sample.get('branch_labels')
        torch.testing.assert_close(sample.pred_score, expected_sample.pred_score.cpu(), **TOLERANCE)


@MODELS.register_module()
class PerSampleLossHead(LinearClsHead):
    def loss(self, feats, data_samples):
        assert len(data_samples) == len(feats[-1])
        return super().loss(feats, data_samples)


@MODELS.register_module()
class ContiguousOnlyBackbone(CompactResNet):
    def forward(self, images):
        (last,) = super().forward(images)
        return (last.view(len(last), -1).view_as(last),)


def test_unsupported_config_falls_back_with_a_warning(tmp_path, capsys):
    verbose = {'log_level': 'INFO', 'train_cfg.max_epochs': 1}
    custom_head = {'model.head.type': 'PerSampleLossHead'}
    runner = run_training('plain_digits', tmp_path / 'a', **verbose | custom_head)
    assert (type(runner.train_loop), type(runner.val_loop)) == (EpochBasedTrainLoop, FastValLoop)
    assert 'PerSampleLossHead overrides loss' in capsys.readouterr().out

    runner = run_training(
        'plain_digits', tmp_path / 'b', **{'model.backbone.type': 'ContiguousOnlyBackbone'}
    )
    assert isinstance(runner.train_loop, FastTrainLoop)

    by_steps = {
        'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=2),
        'param_scheduler': None,
    }
    runner = build_runner(make_tiny_config('plain_digits', tmp_path / 'c', **by_steps))
    assert type(runner.train_loop) is IterBasedTrainLoop
    runner._val_dataloader.update(collate_fn=lambda items: items)
    assert type(runner.val_loop) is ValLoop


def test_hook_can_switch_pipeline(tmp_path):
    sizes = []

    class SizeRecorder(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            sizes.append(data_batch['inputs'].shape[-1])

    larger = [dict(type='Resize', scale=12), dict(type='PackInputs')]
    switch = dict(type='SwitchRecipeHook', schedule=[dict(action_epoch=2, train_pipeline=larger)])
    scoped = dict(_delete_=True, type='EpochBasedTrainLoop', _scope_='mmpretrain', max_epochs=2)
    run_training('plain_digits', tmp_path, switch, SizeRecorder(), train_cfg=scoped)
    assert sizes == [8] * 3 + [12] * 3


@pytest.mark.parametrize(
    'setting', ['yes', {'bf61': True}, {'cache_gb': -1}, {'bf16': 'auto'}, {'cuda_graph': 'on'}]
)
def test_invalid_setting_is_rejected(setting, tmp_path):
    with pytest.raises(UsageError, match='fast'):
        run_training('plain_digits', tmp_path, fast=setting)


@pytest.mark.skipif(torch.cuda.is_available(), reason="The fault is oneDNN's.")
@pytest.mark.parametrize(
    'amp', [{}, {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'bfloat16'}]
)
def test_map_narrower_than_stride_trains_in_fp32(amp, tmp_path):
    options = {'model.backbone.widths': (16, 16, 16, 16, 128), 'model.backbone.depths': (1,) * 5}
    actual = run_training('plain_digits', tmp_path / 'a', fast={'bf16': True}, **options, **amp)
    expected = run_training('plain_digits', tmp_path / 'b', **options)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())


@pytest.mark.skipif(torch.cuda.is_available(), reason='only a CPU is slow at them')
def test_only_depthwise_convolutions_stay_in_fp32_under_bf16(tmp_path):
    precisions = set()

    class ConvolutionRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution_backward.default:
                precisions.add((args[9] > 1, args[1].dtype))  # the groups, and the input
            return func(*args, **(kwargs or {}))

    backbone = dict(type='TimmFeatures', model_name='test_convnext', in_channels=1, patch_size=1)
    options = {'model.backbone': dict(backbone, _delete_=True), 'model.head.in_channels': 64}
    with ConvolutionRecorder():
        runner = run_training('plain_digits', tmp_path, fast={'bf16': True}, **options)
    assert precisions == {(True, torch.float32), (False, torch.bfloat16)}
    conv_types = {type(m) for m in runner.model.modules() if isinstance(m, torch.nn.Conv2d)}
    assert conv_types == {torch.nn.Conv2d}
