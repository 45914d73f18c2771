"""The API as a notebook uses it: in one process, and with no side effect on that process."""

import io
import logging
import multiprocessing
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import MMLogger
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import fgreg_plugin
from fgreg_plugin import Checkpoint, UsageError, evaluate_model, export_model, predict, train_model
from fgreg_plugin.errors import OutputExistsError

from .helpers import create_images, read_names, train_tiny


def capture_process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().numpy().tobytes(),
        [*logging.root.handlers, logging.root.level, logging.root.manager.disable],
        MMLogger.get_current_instance(),
        multiprocessing.get_start_method(allow_none=True),
        torch.backends.cudnn.benchmark,
        signal.getsignal(signal.SIGINT),
    )


def test_a_script_runs_twice_and_preserves_the_process_state(tmp_path):
    data, state, results = create_images(tmp_path / 'data', seed=0), capture_process_state(), []
    for name in ('first', 'second'):
        trained = train_tiny(data, name, method='acad+sps')
        tested = evaluate_model(trained.checkpoint)
        (prediction,) = predict(trained.checkpoint, np.zeros((20, 30, 3), np.uint8))
        (file,) = export_model(trained.checkpoint, f'{name}.safetensors')
        fgreg_plugin.explain_images(trained.checkpoint, [data / 'auk' / '0.png'])
        assert trained.checkpoint == tmp_path / name / 'model.pth' and file.path.is_file()
        assert tested.accuracy == pytest.approx(trained.metrics['accuracy/top1'])
        results.append((trained.metrics, prediction))
        assert capture_process_state() == state
    assert results[0] == results[1]


def test_the_accuracies_equal_scikit_learns(birds, tmp_path):
    data = create_images(tmp_path / 'uneven', seed=1, count=4)
    for path in [*data.glob('auk/[123].png'), data / 'tit/0.png']:
        path.unlink()
    paths = sorted(data.glob('*/*.png'))
    labels = [path.parent.name for path in paths]
    predicted = [prediction.labels[0] for prediction in predict(birds[1].checkpoint, paths)]
    result = evaluate_model(birds[1].checkpoint, data=data)
    assert result.num_images == 8
    assert result.accuracy == pytest.approx(100 * accuracy_score(labels, predicted))
    assert result.balanced_accuracy == pytest.approx(
        100 * balanced_accuracy_score(labels, predicted)
    )


@pytest.mark.parametrize(('suffix', 'mode'), [('jpg', 'RGB'), ('png', 'RGBA'), ('png', 'L')])
def test_an_image_in_memory_gets_the_scores_of_its_file(birds, suffix, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path := Path(f'image.{suffix}'))
    model, image = fgreg_plugin.load(birds[1].checkpoint), Image.open(io.BytesIO(path.read_bytes()))
    (expected,) = predict(model, path)
    for source in (path.read_bytes(), image, np.asarray(image)):
        (actual,) = predict(model, source)
        assert actual == expected._replace(path='<image 0>')


def test_predict_copies_a_reused_buffer_and_reports_invalid_images(birds):
    frames = np.random.default_rng(0).integers(0, 256, (3, 40, 40, 3), np.uint8)

    def read_frames(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    model = fgreg_plugin.load(birds[1].checkpoint)
    assert [*predict(model, read_frames(frames[0].copy()))] == [*predict(model, frames)]
    floats, junk = predict(model, [frames[0] / 255, b'junk'])
    assert 'uint8' in floats.error and junk.error and not junk.labels


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({}, '`data`'),
        ({'data': '.', 'epochs': 0}, '`epochs` must be'),
        ({'data': '.', 'method': 'spss'}, '`method` must be'),
        ({'config': 'plain_digits', 'size': 8}, '`size` goes with `data`'),
    ],
)
def test_errors_name_python_parameters(options, message):
    with pytest.raises(UsageError, match=message) as error:
        train_model(**options)
    assert '--' not in str(error.value)


def test_a_checkpoint_is_read_once(birds, monkeypatch):
    calls, load = [], torch.load
    monkeypatch.setattr(torch, 'load', lambda *args, **kw: calls.append(1) or load(*args, **kw))
    evaluate_model(birds[1].checkpoint)
    assert len(calls) == 1


def test_a_newer_format_is_rejected():
    torch.save({'state_dict': {}, 'meta': {'fgreg': {'format_version': 99}}}, 'new.pth')
    with pytest.raises(UsageError, match='format version 99'):
        Checkpoint('new.pth')


@pytest.mark.parametrize('prefix', ['_orig_mod.', 'module._orig_mod.', 'module.'])
def test_the_keys_of_a_compiled_or_wrapped_model_load(birds, prefix):
    content = Checkpoint(birds[1].checkpoint).content
    weights = {prefix + key: value for key, value in content['state_dict'].items()}
    torch.save({'meta': content['meta'], 'state_dict': weights}, 'wrapped.pth')
    actual = fgreg_plugin.load('wrapped.pth').classifier.state_dict()
    assert all(torch.equal(actual[key], value) for key, value in content['state_dict'].items())


def test_only_unchanged_output_is_replaced(birds):
    data, trained = birds
    commands = {
        'out.json': lambda path: evaluate_model(trained.checkpoint, output_path=path),
        'out.safetensors': lambda path: export_model(trained.checkpoint, path),
        'out.csv': lambda path: fgreg_plugin.predict_files(trained.checkpoint, data, path),
        'out.png': lambda path: fgreg_plugin.plot_training(trained.work_dir, path),
    }
    for name, write in commands.items():
        write(path := Path(name))
        path.chmod(0o600)
        write(path)
        assert path.stat().st_mode & 0o777 == 0o600
        path.write_bytes(edited := path.read_bytes() + b' ')
        with pytest.raises(OutputExistsError, match='`output_path`'):
            write(path)
        assert path.read_bytes() == edited
    with pytest.raises(OutputExistsError):
        commands['out.json'](trained.work_dir / 'split.json')
    assert read_names(trained.work_dir, 'val')


def test_another_file_in_a_report_directory_is_archived(birds, tmp_path):
    (tmp_path / 'report').mkdir()
    (tmp_path / 'report' / 'per_class.csv').write_text('mine')
    evaluate_model(birds[1].checkpoint, report_directory='report')
    assert [path.read_text() for path in tmp_path.glob('report/before_*/*')] == ['mine']


def test_home_relative_paths_and_path_objects_work(birds, tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(home := tmp_path / 'home'))
    create_images(home / 'birds', seed=1)
    trained = train_tiny('~/birds', '~/run', {'load_from': birds[1].checkpoint})
    evaluate_model('~/run/model.pth', data='~/birds', output_path='~/metrics.json')
    assert fgreg_plugin.predict_files('~/run/model.pth', ['~/birds'], '~/out.csv') == (30, [])
    assert {'metrics.json', 'out.csv'} < {path.name for path in home.iterdir()}
    assert f"load_from = '{birds[1].checkpoint}'" in (trained.work_dir / 'config.py').read_text()
    with open(home / 'birds' / 'auk' / '0.png', 'rb') as file:
        assert [bool(row.labels) for row in predict(trained.checkpoint, file)] == [True]
