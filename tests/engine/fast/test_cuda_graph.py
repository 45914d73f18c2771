"""The eager step is the oracle. Without a GPU, `FakeGraph` takes the CUDA graph's role."""

import random
from contextlib import nullcontext

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmpretrain.registry import MODELS
from torch import nn

from fgreg_plugin.engine.fast import cuda_graph
from fgreg_plugin.models import CompactResNet

from .fake_cuda import use_fake_graphs
from .test_training import (
    ADAMW,
    CLIP,
    CROP_AND_FLIP,
    GROUPS,
    MIX,
    OVERFLOWING,
    SMOOTH,
    get_logged_scalars,
    run_training,
)

HAS_GPU = torch.cuda.is_available()
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason='needs a GPU')
# Two epochs of seven full batches and a short one.
BASE_OPTIONS = {
    'train_dataloader.batch_size': 8,
    'train_dataloader.dataset.indices': 60,
    'train_dataloader.dataset.pipeline': [*CROP_AND_FLIP, dict(type='PackInputs')],
    'model.backbone.widths': (8, 16, 32),
    'model.head.in_channels': 32,
    'log_level': 'INFO',
}
GRAPH = {'cuda_graph': True}
ALL_REPLAYS = 14 - cuda_graph.WARMUP_STEPS - 1
STEP_SCHEDULE = {'param_scheduler': [dict(type='LinearLR', start_factor=0.1, by_epoch=False)]}
FP16 = {
    'optim_wrapper.type': 'AmpOptimWrapper',
    'optim_wrapper.loss_scale': dict(growth_interval=3),
}


@pytest.fixture(autouse=True)
def _deterministic_graphs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'deterministic', True)
    with nullcontext() if HAS_GPU else use_fake_graphs(monkeypatch):
        yield


def count_replays(name, directory, *hooks, fast=None, **options):
    """Check that the graph leaves weights and logs as they are, and return its replay count."""
    eager, graphed = (
        run_training(name, directory / str(index), *hooks, fast=setting, **BASE_OPTIONS | options)
        for index, setting in enumerate([{'cuda_graph': False}, fast or GRAPH])
    )
    tolerance = dict(rtol=1e-4, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), **tolerance)
    torch.testing.assert_close(get_logged_scalars(graphed), get_logged_scalars(eager), **tolerance)
    assert graphed.optim_wrapper.inner_count == eager.optim_wrapper.inner_count
    graph = graphed.train_loop.step.graph
    return graph.replay_count if graph else 0


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('acad_digits', CLIP | SMOOTH | GROUPS | STEP_SCHEDULE),
        ('sps_digits', MIX | {'model.head.in_channels': (16, 32), 'model.head.acad': {}}),
        ('acad_digits', OVERFLOWING),
        # In float32 and float64, Adam's rate differs in the last bit.
        pytest.param('plain_digits', ADAMW | GROUPS | STEP_SCHEDULE, marks=requires_gpu),
        pytest.param('acad_digits', FP16 | CLIP, marks=requires_gpu),
        pytest.param('acad_digits', FP16, marks=requires_gpu),
        pytest.param('acad_digits', {'fast.bf16': True}, marks=requires_gpu),
    ],
)
def test_graph_matches_eager_step(name, options, tmp_path):
    assert count_replays(name, tmp_path, **options) == ALL_REPLAYS


def test_graph_matches_eager_step_under_ema(tmp_path):
    assert count_replays('acad_digits', tmp_path, dict(type='EMAHook')) == ALL_REPLAYS


def test_resumed_graph_matches_uninterrupted_graph(tmp_path):
    options = BASE_OPTIONS | STEP_SCHEDULE | {'fast': GRAPH}
    expected = run_training('acad_digits', tmp_path / 'a', **options)
    options |= {'resume': True, 'load_from': str(tmp_path / 'a' / 'epoch_1.pth')}
    resumed = run_training('acad_digits', tmp_path / 'b', **options)
    assert resumed.train_loop.step.graph.replay_count == ALL_REPLAYS - 7
    torch.testing.assert_close(resumed.model.state_dict(), expected.model.state_dict())


class MutationHook(Hook):
    def __init__(self, mutate):
        self._mutate = mutate

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 5:
            self._mutate(runner.model, runner.optim_wrapper.optimizer.param_groups)


MUTATIONS = {
    'attribute': lambda model, _: setattr(model.head.classifier, 'gamma', 0.1),
    'mode': lambda model, _: model.backbone.eval(),
    'frozen': lambda model, _: model.backbone.stem.requires_grad_(False),
    'storage': lambda model, _: setattr(model.head.fc.bias, 'data', model.head.fc.bias.data + 1),
    'module': lambda model, _: model.backbone.stem.append(nn.Tanh()),
    'forward_hook': lambda model, _: model.head.fc.register_forward_hook(lambda *call: call[2] / 2),
    'gradient_hook': lambda model, _: model.head.fc.weight.register_hook(torch.zeros_like),
    'one_rate': lambda _, groups: groups[-1].update(lr=0.5),
    'momentum': lambda _, groups: groups[0].update(momentum=0.1),
}


@pytest.mark.parametrize('mutation', MUTATIONS)
def test_change_by_a_hook_takes_effect(mutation, tmp_path):
    replays = count_replays('acad_digits', tmp_path, MutationHook(MUTATIONS[mutation]), **GROUPS)
    assert 2 <= replays < ALL_REPLAYS


@MODELS.register_module()
class StatefulBackbone(CompactResNet):
    def __init__(self, behavior, **kwargs):
        super().__init__(**kwargs)
        self.behavior, self.call_count = behavior, 0
        if behavior == 'host_tensor':
            self.scale = torch.tensor(2.0)

    def forward(self, images):
        if self.behavior == 'hub':
            images = images * MessageHub.get_current_instance().get_info('iter', 0) / 10
        elif self.behavior == 'random':
            images = images * random.random()
        elif self.behavior == 'counter':
            self.call_count += 1
            images = images * (self.call_count % 3)
        elif self.behavior == 'sync':
            images = images / images.max().item()
        elif self.behavior == 'capture_error' and torch.cuda.is_current_stream_capturing():
            images.max().item()
        return super().forward(images)


@pytest.mark.parametrize(
    ('behavior', 'setting', 'reason'),
    [
        ('hub', True, 'it runs code from'),
        ('random', 'force', 'random numbers on the host'),
        ('counter', 'force', 'changes attributes'),
        pytest.param('sync', 'force', 'synchronizes', marks=requires_gpu),
        pytest.param('host_tensor', 'force', 'another device', marks=requires_gpu),
        pytest.param('capture_error', 'force', 'the capture failed', marks=requires_gpu),
    ],
)
def test_python_state_in_a_module_disables_graph(behavior, setting, reason, tmp_path, capsys):
    options = {'model.backbone.type': 'StatefulBackbone', 'model.backbone.behavior': behavior}
    assert count_replays('acad_digits', tmp_path, fast={'cuda_graph': setting}, **options) == 0
    assert reason in capsys.readouterr().out


def test_stateless_custom_module_can_opt_in(tmp_path):
    options = {'model.backbone.type': 'StatefulBackbone', 'model.backbone.behavior': 'none'}
    replays = count_replays('plain_digits', tmp_path, fast={'cuda_graph': 'force'}, **options)
    assert replays == ALL_REPLAYS


@pytest.mark.parametrize(
    'options',
    [
        {'optim_wrapper.accumulative_counts': 2},
        {'optim_wrapper.optimizer': dict(_delete_=True, type='RMSprop', lr=1e-3)},
        {'default_hooks.adversarial': dict(type='AdversarialHook', eps=0.1, held_out=0)},
    ],
    ids=['accumulation', 'optimizer', 'adversarial'],
)
def test_unsupported_training_stays_eager(options, tmp_path, capsys):
    runner = run_training('acad_digits', tmp_path, fast=GRAPH, **BASE_OPTIONS | options)
    assert getattr(runner.train_loop.step.graph, 'replay_count', 0) == 0
    assert 'without a CUDA graph' in capsys.readouterr().out
