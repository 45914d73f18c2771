import csv
import io
import os
import pickle
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from PIL import Image
from torch import nn
from tqdm import tqdm

from fgreg_plugin import extract_features, load, predict
from fgreg_plugin.inference import conversion, prediction
from fgreg_plugin.models.calibration import fit_calibration, serialize_calibration
from fgreg_plugin.runtime import compiled_model, model_cache
from fgreg_plugin.runtime.pipeline import Step
from fgreg_plugin.runtime.prediction import PredictionOptions, generate_predictions
from fgreg_plugin.signals import handle_signals

from ..helpers import run
from .helpers import LOAD, PACK, read_csv, run_cli, save_untrained


@pytest.fixture(scope='module')
def calibrated(trained, tested, tmp_path_factory):
    """The trained checkpoint with a calibration of three of its classes, converted and cached."""
    model = load(trained[1]).requires_grad_(False)
    paths = list(tested)[:54]
    images, labels = torch.stack([*map(model.preprocess, paths)]), np.arange(54) // 18
    arguments = np.ones(54), np.arange(54), extract_features(model, images), paths
    calibration = serialize_calibration(fit_calibration(model(images), labels, *arguments))
    path = tmp_path_factory.mktemp('calibrated') / 'model.pth'
    torch.save(torch.load(trained[1], weights_only=False) | {'calibration': calibration}, path)
    assert isinstance(conversion.load_compiled(path), compiled_model.CompiledModel)
    return path


@pytest.fixture
def conversions(calibrated, monkeypatch):
    """The models that were converted. Each gets the same result, which is faster."""
    models, compiled = [], conversion.load_compiled(calibrated)
    monkeypatch.setattr(conversion, 'convert_model', lambda m: models.append(m) or compiled)
    return models


def get_top_scores(predictions):
    return [item.scores[0] for item in predictions]


@pytest.mark.parametrize('is_loaded', [False, True])
def test_each_backend_gives_the_ood_score_and_status(is_loaded, calibrated, tested):
    model = load(calibrated)
    scores = torch.stack([sample.pred_score for sample in tested.values()])
    embeddings = extract_features(model, list(tested))
    ood_scores, statuses = model.calibration.assess(scores, embeddings, 0.8)
    actual = [*predict(model if is_loaded else calibrated, tested, precision=0.8, exact=True)]
    assert get_top_scores(actual) == pytest.approx(scores.amax(1).tolist(), abs=1e-5)
    assert [item.ood_score for item in actual] == pytest.approx(ood_scores, abs=1e-4)
    assert [item.status for item in actual] == statuses and len({*statuses}) > 1
    assert len(actual[0]) == 4 and pickle.loads(pickle.dumps(actual[0])).status == statuses[0]


def test_the_command_writes_the_status_and_a_page(calibrated, tested, photos, tmp_path, capsys):
    options = ['--out', tmp_path / 'p.csv', '--report', tmp_path / 'p.html', '--exact']
    assert run_cli('predict', calibrated, photos, *options, '--precision', 0.8) == 0
    expected = [*predict(calibrated, tested, precision=0.8, exact=True)]
    assert [(row['ood_score'], row['status']) for row in read_csv(tmp_path / 'p.csv')] == [
        (f'{item.ood_score:.6f}', item.status) for item in expected
    ]
    assert '山雀' in (tmp_path / 'p.html').read_text('utf-8')
    assert 'No answer' not in capsys.readouterr().err
    assert run_cli('predict', calibrated, expected[0].path, '--precision', 0.999) == 0
    assert 'No answer is confident' in capsys.readouterr().err


def test_a_cached_model_needs_no_torch_and_sends_no_telemetry(calibrated, tested, tmp_path):
    script = """if True:
        import importlib.util, os, sys
        # The libraries also stay silent in CI, and this process inherits the opt-outs.
        for name in [*os.environ]:
            if 'TELEMETRY' in name or name in ('CI', 'TF_BUILD', 'JENKINS_URL', 'GITHUB_ACTIONS'):
                del os.environ[name]
        os.environ['HOME'] = os.environ['XDG_CACHE_HOME'] = sys.argv[1]

        def forbid_network(event, arguments):
            if event in ('socket.connect', 'socket.getaddrinfo', 'urllib.Request'):
                os._exit(3)

        sys.addaudithook(forbid_network)
        from fgreg_launcher import main
        assert main(sys.argv[2:]) == 0
        assert 'openvino' in sys.modules and not {'torch', 'mmengine'} & sys.modules.keys()
        assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'
        if importlib.util.find_spec('onnxruntime'):
            import onnxruntime.datasets
            onnxruntime.InferenceSession(onnxruntime.datasets.get_example('sigmoid.onnx'))
    """
    (home := tmp_path / 'home').mkdir()
    path, sample = next(iter(tested.items()))
    options = ['--device', 'cpu', '--report', tmp_path / 'p.html']
    printed = run(sys.executable, '-c', script, home, 'predict', calibrated, path, *options)
    row = next(csv.DictReader(io.StringIO(printed)))
    assert float(row['score']) == pytest.approx(sample.pred_score.max().item(), abs=1e-5)
    assert row['status'] and not os.listdir(home)


def test_a_signal_is_handled_after_sessions_have_ended(calibrated, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model = conversion.load_compiled(calibrated)
    first, second = (compiled_model.Session(model, 'f32') for _ in range(2))
    del first, second
    with pytest.raises(KeyboardInterrupt), handle_signals():
        signal.raise_signal(signal.SIGINT)


def test_the_cache_follows_the_content_of_the_checkpoint(calibrated, conversions, tmp_path):
    conversion.load_compiled(path := shutil.copy2(calibrated, tmp_path))
    assert not conversions
    content, status = torch.load(path, weights_only=False), os.stat(path)
    content['state_dict']['head.classifier.fc.weight'][0, 0] += 1e-6
    torch.save(content, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(2):
        conversion.load_compiled(path)
    assert len(conversions) == 1


def test_other_software_converts_again(calibrated, conversions, monkeypatch):
    assert any(name.startswith('timm-') for name in model_cache._SOFTWARE)
    monkeypatch.setattr(model_cache, '_SOFTWARE', ['timm-99.dist-info'])
    conversion.load_compiled(calibrated)
    assert len(conversions) == 1


def test_a_corrupt_or_misnamed_entry_is_replaced(calibrated, conversions, tmp_path):
    content = (entry := model_cache.find_entry(calibrated)).read_bytes()
    assert model_cache.read_entry(tmp_path / shutil.copy(entry, tmp_path / 'other.npz')) is None
    flipped = content[:999] + bytes([content[999] ^ 1]) + content[1000:]
    for count, corrupt in enumerate((b'', content[:-50], flipped), 1):
        entry.write_bytes(corrupt)
        conversion.load_compiled(calibrated)
        assert len(conversions) == count and model_cache.read_entry(entry)


def test_a_checkpoint_replaced_during_conversion_is_not_cached(calibrated, tmp_path, monkeypatch):
    save_untrained(path := tmp_path / 'm.pth')
    entry, compiled = model_cache.find_entry(path), conversion.load_compiled(calibrated)
    monkeypatch.setattr(conversion, 'convert_model', lambda _: save_untrained(path) and compiled)
    conversion.load_compiled(path)
    assert not entry.exists() and not model_cache.find_entry(path).exists()


def test_the_cache_is_bounded_and_leaves_auto_to_a_gpu(calibrated, tmp_path, monkeypatch):
    compiled, entries = conversion.load_compiled(calibrated), []
    for index in range(3):
        entries.append(tmp_path / 'models' / f'{index}{model_cache.SUFFIX}')
        model_cache.write_entry(entries[-1], compiled, has_accelerator=True)
        os.utime(entries[-1], (index, index))
        monkeypatch.setattr(model_cache, 'MAX_CACHE_BYTES', 2.5 * entries[-1].stat().st_size)
    assert [entry.exists() for entry in entries] == [False, True, True]
    devices = ('cpu', 'auto', 'cuda')
    assert [bool(model_cache.read_entry(entries[2], d)) for d in devices] == [True, False, False]


def test_an_unwritable_cache_still_predicts(calibrated, conversions, tested, monkeypatch):
    monkeypatch.setenv('FGREG_CACHE_DIR', str(calibrated / 'below_a_file'))
    assert next(predict(calibrated, tested, device='cpu')).status and conversions


def test_a_few_images_in_python_wait_for_no_conversion(conversions, tested, tmp_path):
    save_untrained(path := tmp_path / 'm.pth')
    paths = list(tested)[:2]
    assert [*predict(path, paths)] == [*predict(load(path), paths)] and not conversions


def test_a_users_own_module_is_never_cached(conversions, tmp_path, monkeypatch):
    class OwnNeck(nn.Module):
        def forward(self, features):
            return (features[-1].amax((2, 3)),)

    monkeypatch.setitem(MODELS.module_dict, 'OwnNeck', OwnNeck)
    save_untrained(path := tmp_path / 'm.pth', neck=dict(type='OwnNeck'))
    assert isinstance(conversion.load_compiled(path), nn.Module) and not conversions


def test_torch_runs_what_cannot_be_converted(tested, tmp_path, monkeypatch):
    save_untrained(path := tmp_path / 'm.pth', pipeline=[LOAD, PACK])
    paths = list(tested)[: prediction.MIN_IMAGES_TO_COMPILE]
    assert [*predict(path, paths)] == [*predict(load(path), paths)]
    monkeypatch.delattr(conversion, 'convert_model')  # a second attempt would fail
    assert isinstance(conversion.load_compiled(path), nn.Module)


@pytest.mark.parametrize(('cause', 'attempt_count'), [(OSError(), 2), (RuntimeError(), 1)])
def test_only_a_transient_failure_is_tried_again(
    cause, attempt_count, tested, tmp_path, monkeypatch
):
    save_untrained(path := tmp_path / 'm.pth')
    monkeypatch.setenv('FGREG_CACHE_DIR', str(tmp_path))
    monkeypatch.setattr(torch.export, 'export', export := mock.Mock(side_effect=cause))
    for _ in range(2):
        assert isinstance(conversion.load_compiled(path), nn.Module)
    assert export.call_count == attempt_count
    monkeypatch.setattr(prediction, 'IMAGES_PER_CORE_TO_CONVERT', 1)
    assert len([*predict(path, tested, device='cpu')]) == len(tested)
    assert (export.call_count > attempt_count) == isinstance(cause, OSError)


def test_threads_load_and_convert_one_at_a_time(tested, tmp_path, monkeypatch):
    save_untrained(path := tmp_path / 'm.pth')
    monkeypatch.setenv('FGREG_CACHE_DIR', str(tmp_path))
    monkeypatch.setattr(torch.export, 'export', export := mock.Mock(wraps=torch.export.export))
    stderr, paths = sys.stderr, list(tested)
    with ThreadPoolExecutor(4) as pool:
        small = [*pool.map(lambda image: [*predict(path, image, device='cpu')], paths[:8])]
        large = [*pool.map(lambda _: [*predict(path, paths[:16], device='cpu')], range(3))]
    assert large[0] == large[1] == large[2] and export.call_count == 1 and sys.stderr is stderr
    expected = get_top_scores(large[0][:8])
    assert get_top_scores(item for (item,) in small) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    'wrap',
    [
        np.array,
        lambda paths: np.array(paths, object),
        lambda paths: tqdm(iter(paths), disable=True),
    ],
)
def test_any_iterable_of_paths_gives_the_result_of_a_list(wrap, trained, tested):
    model, paths = load(trained[1]), list(tested)[:3]
    assert [*predict(model, wrap(paths))] == [*predict(model, paths)]


def test_a_users_own_module_is_initialized_before_loading(tmp_path, monkeypatch):
    class SeededNeck(nn.Module):
        def __init__(self):
            super().__init__()
            weight = nn.Parameter(torch.zeros(3))
            nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))
            self.register_buffer('projection', weight.detach(), persistent=False)

        def forward(self, features):
            return (features[-1].amax((2, 3)),)

    monkeypatch.setitem(MODELS.module_dict, 'SeededNeck', SeededNeck)
    save_untrained(path := tmp_path / 'm.pth', neck=dict(type='SeededNeck'))
    assert torch.equal(load(path).classifier.neck.projection, SeededNeck().projection)


def test_a_loaded_model_is_converted_as_it_is_during_a_long_stream(trained, tested, monkeypatch):
    model, calls = load(trained[1]), []
    model.classifier.head.fc.weight.data *= 0.5
    expected = get_top_scores(predict(model, list(tested)[:40]))
    monkeypatch.setattr(prediction, 'IMAGES_PER_CORE_TO_CONVERT', 1)
    run_graph = compiled_model.Session.run
    monkeypatch.setattr(compiled_model.Session, 'run', lambda *a: calls.append(1) or run_graph(*a))
    actual = get_top_scores(predict(model, iter(list(tested)[:40])))
    assert actual == pytest.approx(expected, abs=1e-5) and 1 < len(calls) <= 40


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != 'AVX512', reason='OpenVINO cannot emulate bf16'
)
def test_openvinos_bf16_moves_the_scores_but_no_label(calibrated, tested, monkeypatch):
    monkeypatch.setattr(compiled_model, 'has_bf16', lambda: True)
    actual, expected = (
        [*predict(calibrated, tested, top_k=1, device='cpu', exact=exact)]
        for exact in (False, True)
    )
    assert [item.labels for item in actual] == [item.labels for item in expected]
    assert get_top_scores(actual) == pytest.approx(get_top_scores(expected), abs=0.05)
    assert get_top_scores(actual) != get_top_scores(expected)


def test_fp32_decides_the_close_calls_of_bf16(calibrated, tested, monkeypatch):
    class NoisySession(compiled_model.Session):
        def __init__(self, model, number_type, worker_count):
            super().__init__(model, 'f32', worker_count)
            self.noise = 0.8 * (number_type == 'bf16')

        def run(self, pixels):
            output = super().run(pixels)
            generator = np.random.default_rng(pixels.sum())
            output[:4] += generator.uniform(-self.noise, self.noise, 4)
            return output

    monkeypatch.setattr(compiled_model, 'Session', NoisySession)
    monkeypatch.setattr(compiled_model, 'has_bf16', lambda: True)
    first, last = (np.asarray(Image.open(path).resize((32, 32))) for path in list(tested)[::71])
    thresholds = np.random.default_rng(0).random((32, 32, 1))
    masks = thresholds < np.linspace(0, 1, 200)[:, None, None, None]
    images = np.where(masks, first, last)  # from one class to another, in small steps

    def classify(**options):
        return [*predict(calibrated, images, top_k=1, device='cpu', **options)]

    actual, expected = classify(), classify(exact=True)
    assert [item.labels for item in actual] == [item.labels for item in expected]
    assert 0 < sum(a == b for a, b in zip(actual, expected)) < len(images)
    monkeypatch.setattr(compiled_model, 'SAFETY_FACTOR', 0)
    assert [item.labels for item in classify()] != [item.labels for item in expected]


@pytest.mark.parametrize(('backend', 'is_reduced'), [('pillow', True), ('cv2', False)])
def test_jpegs_are_reduced_only_before_an_antialiased_resize(
    backend, is_reduced, calibrated, tested, tmp_path, monkeypatch
):
    monkeypatch.setattr(compiled_model, 'has_bf16', lambda: False)
    model = replace(conversion.load_compiled(calibrated), steps=[Step('resize', [16, 16], backend)])
    paths = [tmp_path / f'{index}.jpg' for index in range(len(tested))]
    for source, path in zip(tested, paths):
        Image.open(source).resize((150, 131)).save(path)
    paths[8].write_bytes(b'')  # one of the sample
    actual, expected = (
        [*generate_predictions(model, paths, PredictionOptions(top_k=1, exact=exact))]
        for exact in (False, True)
    )
    assert [item.labels for item in actual] == [item.labels for item in expected]
    assert (actual != expected) == is_reduced and 'empty' in actual[8].error
