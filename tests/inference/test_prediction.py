import csv
import io
import itertools
import os
import shutil
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from fgreg_plugin import load, predict
from fgreg_plugin.inference import prediction
from fgreg_plugin.runtime.prediction import LARGE_JOB_SIZE, PredictionOptions

from .helpers import CLASSES, LOAD, PACK, read_csv, run_cli, save_untrained


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_predict_agrees_with_a_test_run(trained, tested, photos, tmp_path, two_threads):
    assert len(tested) >= LARGE_JOB_SIZE
    options = ['--out', tmp_path / 'p.csv', '--top-k', 5, '--exact']
    assert run_cli('predict', trained[1], photos, *options) == 0
    rows = read_csv(tmp_path / 'p.csv')
    assert list(rows[0])[:5] == ['path', 'label', 'score', 'label_2', 'score_2']
    assert list(rows[0])[-4:] == ['score_4', 'error', 'ood_score', 'status']
    assert {row['ood_score'] + row['status'] for row in rows} == {''}  # it has no calibration
    assert [row['path'] for row in rows] == list(tested)
    for row, sample in zip(rows, tested.values()):
        assert row['label'].lstrip("'") == CLASSES[sample.pred_label]
        scores = [float(row[name]) for name in row if name.startswith('score')]
        assert scores == pytest.approx(sorted(sample.pred_score.tolist())[::-1], abs=1e-5)
    assert {row['label'] for row in rows} == {'10', '<b>x', "'=1+1", 'é 山雀'}


def test_a_baselines_checkpoint_predicts_like_any_other(tested, tmp_path, two_threads):
    regularisers = [dict(type='ADL', after='backbone.stages.[01]')]
    classifier = save_untrained(
        tmp_path / 'm.pth', type='RegularisedClassifier', regularisers=regularisers
    )
    model = load(tmp_path / 'm.pth')
    samples = classifier.test_step({'inputs': list(map(model.preprocessing, tested))})
    expected = [sample.pred_score.max().item() for sample in samples]
    assert [item.scores[0] for item in predict(model, tested)] == pytest.approx(expected, abs=1e-5)


def test_each_image_format_gives_the_same_prediction(trained, tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    pixels[:10] = 0
    colour, grey = Image.fromarray(pixels), Image.fromarray(pixels[..., 0] // 4)
    exif = Image.Exif()
    exif[274] = 6
    for name in ('colour.png', 'colour.BMP', 'colour.tiff', 'colour.webp'):
        colour.save(tmp_path / name, lossless=True)
    colour.save(tmp_path / 'colour.jpg', 'PNG')
    colour.convert('RGBA').save(tmp_path / 'colour.alpha.png')
    colour.convert('CMYK').save(tmp_path / 'colour.cmyk.tiff')
    colour.rotate(90, expand=True).save(tmp_path / 'colour.turned.png', exif=exif)
    grey.convert('RGB').save(tmp_path / 'grey.png')
    grey.save(tmp_path / 'grey.l.png')
    grey.convert('P').save(tmp_path / 'grey.palette.png')
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(tmp_path / 'grey.deep.png')
    (tmp_path / '__MACOSX').mkdir()
    for junk in ('__MACOSX/a.jpg', '._a.jpg', '.DS_Store', 'Thumbs.db', 'notes.txt'):
        (tmp_path / junk).write_text('junk')

    assert run_cli('predict', trained[1], tmp_path) == 0
    printed = capsys.readouterr()
    assert 'Skipped 2 ' in printed.err and '__MACOSX' in printed.err
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    assert len(rows) == 12
    scores = [float(row['score']) for row in rows]
    assert scores == pytest.approx([scores[0]] * 8 + [scores[-1]] * 4, abs=2e-6)
    assert abs(scores[0] - scores[-1]) > 1e-3


def test_bad_files_get_error_rows_and_the_rest_are_kept(trained, tested, tmp_path, capsys):
    good = next(iter(tested))
    content = open(good, 'rb').read()  # noqa: SIM115
    (tmp_path / 'a empty.jpg').touch()
    (tmp_path / 'c cut.jpg').write_bytes(content[: len(content) // 2])
    Image.new('1', (10_000, 9_000)).save(tmp_path / 'd huge.png')
    for name in ('b.jpg', os.fsdecode(b'e\xff.jpg')):
        shutil.copy(good, tmp_path / name)
    assert run_cli('predict', trained[1], tmp_path, '--out', tmp_path / 'p.csv') == 2
    assert '3 of 5 files' in capsys.readouterr().err
    rows = read_csv(tmp_path / 'p.csv')
    assert [bool(row['label']) for row in rows] == [False, True, False, False, True]
    assert all(row['path'] in row['error'] for row in rows if not row['label'])
    assert (
        'empty' in rows[0]['error'] and 'Scale it down' in rows[3]['error'] and not rows[1]['error']
    )


def test_a_file_name_stays_text(trained, tested, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cell in (('=2+2,"x".jpg', '\'=2+2,"x".jpg'), ('a\r=1+1.jpg', 'a\\r=1+1.jpg')):
        shutil.copy(next(iter(tested)), name)
        assert run_cli('predict', trained[1], name, '--out', 'p.csv') == 0
        assert [row['path'] for row in read_csv('p.csv')] == [cell]
    assert (tmp_path / 'p.csv').read_bytes().startswith(b'path,label,score,')


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['nowhere.jpg', '--out', 'old.csv'], 'does not exist'),
        (['.', '--out', 'old.csv'], 'no images'),
        (['old.csv', '--out', 'model.pth'], '.csv file'),
        (['old.csv', '--out', 'old.csv'], 'not an unchanged output'),
        (['old.csv', '--out', 'new.csv', '--top-k', '0'], 'at least 1'),
        (['old.csv', '--out', 'new.csv', '--precision', '95'], '--precision must be above 0'),
        (['old.csv', '--out', 'new.csv', '--report', 'old.csv'], '.html file'),
    ],
)
def test_predict_keeps_existing_files_on_invalid_arguments(
    arguments, message, trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'old.csv').write_text('kept')
    assert run_cli('predict', trained[1], *arguments) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {'old.csv': 'kept'}


def test_it_reads_only_a_few_batches_ahead(trained, tested):
    taken = itertools.count()
    endless = (path for path, _ in zip(itertools.cycle(tested), taken))
    assert len(list(itertools.islice(predict(load(trained[1]), endless, batch_size=4), 100))) == 100
    assert next(taken) <= 100 + 4 * (2 * prediction.MAX_WORKERS + 1)


def test_images_of_different_sizes_are_not_padded_into_one_batch(tested, tmp_path):
    save_untrained(tmp_path / 'm.pth', pipeline=[LOAD, PACK])
    model, paths = load(tmp_path / 'm.pth'), list(tested)[:5]
    with torch.no_grad():
        expected = [float(model(model.preprocess(path)[None]).softmax(1).max()) for path in paths]
    assert [item.scores[0] for item in predict(model, paths)] == pytest.approx(expected)


def test_the_reference_model_decides_a_small_margin(tested, tmp_path, monkeypatch):
    save_untrained(tmp_path / 'm.pth')
    model, stray = load(tmp_path / 'm.pth'), load(tmp_path / 'm.pth')
    for item, lead in ((model, 1e-5), (stray, -1e-5)):
        item.classifier.head.fc.weight.data.zero_()
        item.classifier.head.fc.bias.data = torch.tensor([1, 1 + lead, 0, 0])
    monkeypatch.setattr(prediction, '_optimize_model', lambda *_: stray)
    assert {item.labels[0] for item in predict(model, tested)} == {'1'}


@pytest.mark.parametrize(('device', 'thread_count'), [('cuda', 2), ('mps', 1)])
def test_only_one_thread_uses_mps(device, thread_count, trained, tested, two_threads, monkeypatch):
    backend, threads = prediction.TorchBackend(load(trained[1])), set()
    backend._device = torch.device(device)  # the workers still compute on the CPU
    monkeypatch.setattr(prediction, 'disable_tf32', nullcontext)
    barrier = threading.Barrier(thread_count, timeout=30)

    def wait_for_other_threads(module, inputs):
        threads.add(threading.get_ident())
        barrier.wait()

    backend._model.register_forward_pre_hook(wait_for_other_threads)
    images = ((path, path) for path in list(tested)[:16])
    assert len([*backend.compute_outputs(images, 16, PredictionOptions(batch_size=2))]) == 16
    assert len(threads) == thread_count
