import csv
import os

from fgreg_plugin.evaluation.error_analysis import ErrorReport, Outcome
from fgreg_plugin.report.error_files import write_error_report
from fgreg_plugin.report.terminal import print_error_report, print_table


def make_report(classes, directory='birds'):
    """Return a report on 200 images, of which every second one is mistaken for the last class."""
    last = len(classes) - 1
    outcomes = [
        Outcome(i % last, last if i % 2 else i % last, 0.6, 0.3, f'{directory}/{i % 3}/{i}.jpg', i)
        for i in range(200)
    ]
    return ErrorReport(outcomes, classes)


def read_rows(path):
    with path.open(encoding='utf-8-sig') as file:
        return list(csv.DictReader(file))


def test_report_size_does_not_grow_with_class_count_above_1000(tmp_path):
    write_error_report(make_report([f'c{i}' for i in range(1000)]), tmp_path, 'model.pth')
    assert len(read_rows(tmp_path / 'confusion_matrix.csv')) == 1000

    write_error_report(make_report([f'c{i}' for i in range(10_000)]), tmp_path, 'model.pth')
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 150_000
    assert 'confusion_matrix.csv' not in (tmp_path / 'errors.html').read_text('utf-8')
    assert not (tmp_path / 'confusion_matrix.csv').exists()
    assert sum(int(row['images']) for row in read_rows(tmp_path / 'confused_pairs.csv')) == 100
    assert sum(int(row['correct']) for row in read_rows(tmp_path / 'per_class.csv')) == 100


def test_report_holds_no_absolute_path(tmp_path):
    report = make_report(['a', 'b', 'c'], '/home/ada/birds')
    write_error_report(report, tmp_path, '/home/ada/run/model.pth')
    assert read_rows(tmp_path / 'wrong_images.csv')[0]['path'] == os.path.join('1', '1.jpg')
    assert not [path for path in tmp_path.glob('[!.]*') if b'/ada' in path.read_bytes()]


def test_terminal_tables_escape_control_characters_and_undecodable_bytes(capsys):
    latin_1_name = b'm\xe9sange'.decode(errors='surrogateescape')
    print_error_report(make_report(['山雀', '\x1b]0;title\x07', latin_1_name]))
    print_table(['\x9b2J'], [['é 山雀']])
    output = capsys.readouterr().out
    assert all(
        text in output for text in (r'\x1b]0;title\x07', r'm\udce9sange', r'\x9b2J', 'é 山雀')
    )
    assert output.replace('\n', '').isprintable()
