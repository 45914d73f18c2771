"""A study, a training history, an error report and explanations that version 0.3.0 wrote.

The study is `fgreg compare tiny.py --seeds 2`, interrupted in seed 1's second epoch. Its logs are
removed, and the absolute path in its checkpoints is made relative. `resumed_result.json` and
`tables.csv` are from 0.3.0's own resumption. The other files are from seed 0.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fgreg_plugin.cli import main
from fgreg_plugin.engine.diagnostics.history import read_history
from fgreg_plugin.studies.run import VERSION

STORED = Path(__file__).parent / 'version_1'
RUNS = Path('study/runs/tiny-c27d6b1e6c')
CHECKPOINT = str(RUNS / 'seed0' / 'epoch_2.pth')


@pytest.fixture(autouse=True)
def _work_in_copy_of_study(tmp_path, monkeypatch):
    shutil.copytree(STORED / 'study', tmp_path / 'study')
    monkeypatch.chdir(tmp_path)


def flatten(value, prefix=''):
    """Map the path of each leaf of a JSON value to that leaf."""
    if not isinstance(value, dict | list) or not value:
        return {prefix: value or None} if isinstance(value, dict | list) else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten(item, f'{prefix}/{key}').items()}


def read_json(path):
    return flatten(json.loads(Path(path).read_bytes()))


def read_rows(path):
    with open(path, encoding='utf-8-sig') as file:
        return list(csv.reader(file))


def test_stored_study_is_reused_and_resumed(capsys):
    command = ['compare', 'study/tiny.py', '--seeds', '2', '--work-dir', 'study', '--out', 'out']
    finished = {path: path.stat().st_mtime_ns for path in (RUNS / 'seed0').glob('*.*')}
    assert main(command) == 0
    assert '1 trained, 1 interrupted' in capsys.readouterr().out
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    (log,) = RUNS.glob('seed1/*/vis_data/scalars.json')
    assert list(read_history(log.parents[2]).training['loss']) == [6]  # only the second epoch
    actual, expected = map(read_json, (RUNS / 'seed1/result.json', 'study/resumed_result.json'))
    for results in (actual, expected):
        assert results.pop('/figures/seconds') > 0 < results.pop('/figures/cpu_seconds')
    assert actual == pytest.approx(expected, rel=1e-3)
    # The attacks have changed since, so they are repeated on the stored checkpoint.
    old, new = (read_json(RUNS / f'seed0/robustness{v}-4cfc813c99.json') for v in ('', 2))
    assert new.keys() >= old.keys()
    assert [row[:-1] for row in read_rows('out/tables.csv')[:2]] == read_rows('study/tables.csv')[
        :2
    ]

    tables = Path('out/tables.md').read_text('utf-8')
    assert f'version 0.3.0 or earlier, then {VERSION}: tiny, seed 0; tiny, seed 1.' in tables


@pytest.mark.parametrize(
    ('arguments', 'directory'),
    [
        ('own.py', 'own-aa1734e386'),
        ('own.py --fast', 'own-048fbd82d4'),
        ('own.py --no-fast', 'own-00a796e995'),
        ('own.py --cfg-options train_dataloader.batch_size=4', 'own-c98c82cc9e'),
        ('plain_digits', 'plain_digits-8c2ddf9b13'),
    ],
)
def test_run_directory_names_are_unchanged(arguments, directory, capsys):
    loader = dict(dataset=dict(type='LabelledImages', data_root='/data/birds', pipeline=[]))
    Path('own.py').write_text(f'train_dataloader = {loader}\ntest_dataloader = {loader}\n')
    assert main(['compare', *arguments.split(), '--work-dir', '/studies', '--dry-run']) == 0
    assert f'/studies/runs/{directory}/seed0' in capsys.readouterr().out


def test_stored_history_is_plotted():
    history = read_history(STORED / 'history')
    assert list(history.training['features_std']) == [1, 3, 6]
    assert list(history.validation['accuracy/top1']) == [1, 2]
    assert main(['plot', str(STORED / 'history'), '--out', 'curves.png']) == 0
    assert Image.open('curves.png').width > 500


def test_error_report_matches_stored_files():
    assert main(['test', CHECKPOINT, '--report', 'report']) == 0
    for path in (STORED / 'error_report').iterdir():
        actual, expected = read_rows(f'report/{path.name}'), read_rows(path)
        assert actual[0] == expected[0] and len(actual) == len(expected)
        if path.stem not in ('calibration', 'wrong_images'):  # those hold rounded scores
            assert actual == expected


@pytest.mark.parametrize(
    ('arguments', 'name'),
    [
        ('digit.png --eps 0.1 --top-k 2', '0001_digit.json'),
        ('--measure regions deletion --max-images 3', 'measures.json'),
    ],
)
def test_explanations_match_stored_json(arguments, name):
    shutil.copy(STORED / 'explanations' / 'digit.png', '.')
    assert main(['explain', CHECKPOINT, *arguments.split(), '--out', 'out']) == 0
    actual, expected = read_json(f'out/{name}'), read_json(STORED / 'explanations' / name)
    assert actual == pytest.approx(expected, abs=2e-3)
