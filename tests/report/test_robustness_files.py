import csv
import json
import re

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.report.robustness_files import write_report


def test_files_hold_the_accuracies_and_escape_names(digits, tmp_path):
    report = evaluate_robustness(*digits, eps=[0.2, 0.1], attacks='fgsm', max_images=40)
    classes = [f'=1+{digit}<b>山雀' for digit in range(10)]
    write_report(report, tmp_path, classes, checkpoint='<script>x.pth')

    record = json.loads((tmp_path / 'robustness.json').read_text())
    assert (record['format_version'], record['num_images']) == (1, 40)
    assert record['settings']['eps'] == [0.2, 0.1]
    with (tmp_path / 'robustness.csv').open(encoding='utf-8-sig', newline='') as file:
        rows = list(csv.DictReader(file))
    for result in record['figures']:
        assert 100 * sum(int(row[result['key']]) for row in rows) / 40 == result['accuracy']
        assert result['interval'][0] <= result['accuracy'] <= result['interval'][1]
    assert [row['label'] for row in rows] == [
        f"'{classes[digits[2][int(r['index'])]]}" for r in rows
    ]

    page = (tmp_path / 'robustness.html').read_text(encoding='utf-8')
    assert '&lt;b&gt;山雀' in page
    assert not re.search('<b>|<script', page)
    sources = re.findall(r'(?:src|href)="([^;"]*)', page)
    assert set(sources) == {'data:image/png', 'data:image/svg+xml'}


def test_files_hold_no_absolute_path(digits, tmp_path):
    report = evaluate_robustness(*digits, eps=0, max_images=2, checks=False)
    root = tmp_path / 'private_name'
    for image, name in zip(report.images, ('a/1.png', 'b/2.png')):
        image.path = str(root / 'birds' / name)
    options = {'load_from': str(root / 'start.pth')}
    write_report(report, tmp_path, checkpoint=root / 'model.pth', cfg_options=options)
    texts = {path.suffix: path.read_text('utf-8') for path in tmp_path.glob('robustness.*')}
    assert not any('private_name' in text for text in texts.values())
    assert ',a/1.png,' in texts['.csv']
    assert json.loads(texts['.json'])['checkpoint'] == 'model.pth'
