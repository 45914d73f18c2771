import numpy as np
import pytest
import torch
from mmengine.device import get_device

from fgreg_launcher import commands, parse_arguments
from fgreg_plugin import UsageError, evaluate_model, load, predict

from .helpers import create_images, train_tiny


@pytest.mark.parametrize(
    'command', sorted(commands.COMMANDS.keys() - {'clear-cache', 'plot', 'export'})
)
def test_each_command_that_computes_takes_a_device(command):
    files = {'demo': [], 'predict': ['a', 'b']}.get(command, ['a'])
    assert parse_arguments([command, *files, '--device', 'cuda:1']).device == 'cuda:1'


@pytest.mark.parametrize(('device', 'message'), [('gpu', 'must be auto'), ('cuda:63', 'finds')])
def test_an_unknown_or_absent_device_is_rejected_before_any_work(device, message):
    with pytest.raises(UsageError, match=f'`device`.* {message}'):
        train_tiny('missing', 'run', device=device)


def test_cpu_overrides_the_default_device_for_one_call(tmp_path, monkeypatch):
    monkeypatch.setattr('mmengine.device.utils.DEVICE', 'meta')  # on which nothing can train
    checkpoint = train_tiny(
        create_images(tmp_path / 'data', seed=0), 'run', device='cpu'
    ).checkpoint
    assert evaluate_model(checkpoint, device='cpu').num_images == 6 and get_device() == 'meta'


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
def test_a_gpu_gives_the_scores_of_the_cpu(birds):
    images = np.random.default_rng(0).integers(0, 256, (100, 40, 40, 3), np.uint8)
    on_cpu, on_gpu = ([*predict(birds[1].checkpoint, images, device=d)] for d in ('cpu', 'cuda:0'))
    assert [p.labels[0] for p in on_gpu] == [p.labels[0] for p in on_cpu]
    assert [p.scores[0] for p in on_gpu] == pytest.approx([p.scores[0] for p in on_cpu], abs=1e-5)
    on_cpu, on_gpu = (evaluate_model(birds[1].checkpoint, device=d) for d in ('cpu', 'cuda:0'))
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, abs=1e-5)


def test_predict_halves_a_batch_that_runs_out_of_memory(birds):
    def limit_memory(module, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError('CUDA out of memory.')

    model, paths = load(birds[1].checkpoint), sorted(birds[0].glob('*/*.png'))
    expected = [prediction.scores[0] for prediction in predict(model, paths)]
    model.register_forward_pre_hook(limit_memory)
    assert [p.scores[0] for p in predict(model, paths)] == pytest.approx(expected, abs=1e-6)


def test_tta_averages_the_scores_of_an_image_and_its_mirror_image(tmp_path):
    checkpoint = train_tiny(
        create_images(tmp_path / 'data', seed=0), 'run', method='sps'
    ).checkpoint
    model = load(checkpoint).requires_grad_(False)
    for outcome in evaluate_model(checkpoint, tta=True).errors.outcomes:
        image = model.preprocess(outcome.path)
        scores = model(torch.stack([image, image.flip(-1)])).softmax(1)
        assert outcome.label_score == pytest.approx(scores.mean(0)[outcome.label].item(), abs=1e-6)
        assert not torch.allclose(scores[0], scores[1], atol=1e-6)
