import json

import numpy as np
import pytest
from sklearn import metrics

from fgreg_plugin.evaluation.error_analysis import ErrorReport, Outcome

from .helpers import CLASSES, read_csv, run_cli, save_edited


@pytest.fixture(autouse=True)
def _use_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_checkpoint_alone_gives_the_metrics_of_its_config(trained, photos, tmp_path):
    config, checkpoint = trained
    moved = save_edited(checkpoint, 'moved.pth', {'test_dataloader.dataset.data_root': 'gone'})
    assert run_cli('test', config, '--out', 'with.json', checkpoint) == 0
    assert run_cli('test', checkpoint, '--out', 'alone.json') == 0
    assert run_cli('test', '--data-root', photos, moved, '--out', 'moved.json') == 0
    figures = [json.loads(path.read_text()) for path in tmp_path.glob('*.json')]
    assert figures == [figures[0]] * 3 and figures[0]['accuracy/top1'] > 40


def test_robustness_takes_a_checkpoint_alone(trained, tmp_path):
    config, checkpoint = trained
    options = ['--eps', '0.2', '--max-images', 3, '--no-checks', '--transfer-from', checkpoint]
    assert run_cli('robustness', checkpoint, *options, '--out', 'alone') == 0
    assert run_cli('robustness', config, checkpoint, *options, '--out', 'with') == 0
    rows = read_csv('alone/robustness.csv')
    assert len(rows) == 3 and rows == read_csv('with/robustness.csv')


@pytest.mark.parametrize('loop', ['--fast', '--no-fast'])
def test_the_report_agrees_with_scikit_learn(loop, trained, tested, tmp_path, capsys):
    assert run_cli('test', trained[1], loop, '--report', 'r', '--out', 'figures.json') == 0
    labels = np.array([int(sample.gt_label) for sample in tested.values()])
    scores = np.array([sample.pred_score.tolist() for sample in tested.values()])
    tops, top_scores = scores.argmax(1), scores.max(1)
    matrix, names = metrics.confusion_matrix(labels, tops), ['10', '<b>x', "'=1+1", 'é 山雀']

    rows = read_csv('r/confusion_matrix.csv')
    assert [[int(row[name]) for name in names] for row in rows] == matrix.tolist()
    recall = dict(zip(names, 100 * metrics.recall_score(labels, tops, average=None)))
    actual = {row['label']: float(row['accuracy']) for row in read_csv('r/per_class.csv')}
    assert actual == pytest.approx(recall, abs=0.01)
    paths = ['/'.join(path.split('/')[-2:]) for path in tested]  # relative to the dataset
    wrong = [(str(i), path) for i, path in enumerate(paths) if labels[i] != tops[i]]
    wrong.sort(key=lambda image: -top_scores[int(image[0])])
    assert (
        wrong
        and [(r['index'], r['path'].lstrip("'")) for r in read_csv('r/wrong_images.csv')] == wrong
    )
    pair = read_csv('r/confused_pairs.csv')[0]
    assert int(pair['images']) + int(pair['the_other_way']) == np.triu(matrix + matrix.T, 1).max()

    gaps, _ = np.histogram(top_scores, 15, (0, 1), weights=(tops == labels) - top_scores)
    figures = json.loads((tmp_path / 'figures.json').read_text())
    assert figures['errors/calibration_error'] == pytest.approx(
        100 * abs(gaps).sum() / 72, abs=1e-3
    )
    assert figures['errors/mean_class_accuracy'] == pytest.approx(np.mean(list(recall.values())))
    page = (tmp_path / 'r' / 'errors.html').read_text()
    assert CLASSES[1] not in page and '&lt;b&gt;x' in page
    assert f'{len(wrong)} of 72 images are wrong' in capsys.readouterr().out


def test_a_class_without_images_does_not_count_and_each_pair_is_listed_once():
    results = [(0, 0), (0, 1), (1, 0), (1, 2), (1, 2), (1, 2)]
    report = ErrorReport([Outcome(*item, 1.0, 0.0, None, 0) for item in results], 'abc')
    assert report.mean_class_accuracy == 25
    assert report.confused_pairs == [(1, 2), (0, 1)]
    assert report.calibration_error == pytest.approx(100 * 5 / 6)
