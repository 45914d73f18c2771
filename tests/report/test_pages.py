"""The pages of photographs, for 10,000 images with long names that look like markup."""

import base64
import io
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

from fgreg_plugin.evaluation.audit_records import AuditFinding
from fgreg_plugin.evaluation.error_analysis import ErrorReport, Outcome
from fgreg_plugin.evaluation.nearest_images import NearestImages, TrainingImage
from fgreg_plugin.files import make_paths_relative
from fgreg_plugin.report.audit_files import write_audit
from fgreg_plugin.report.error_files import MAX_PAGE_IMAGES, write_error_report
from fgreg_plugin.report.prediction_page import write_prediction_page
from fgreg_plugin.report.thumbnails import encode_thumbnails

from ..inference.helpers import read_csv
from .browser import inspect_pages

IMAGE_COUNT = 10_000
MARKUP = '"><marquee>山雀 &amp;'
CLASSES = [MARKUP, '=1+1', 'x' * 120, *(f'class_{index}' for index in range(147))]
STATUSES = ('confident', 'uncertain', 'unknown')
ISSUE_TYPES = ('label_error', 'exact_duplicate', 'near_duplicate', 'outlier', 'unreadable')


def make_prediction(path, label='tit', score=0.9, status=None, error=None):
    labels, scores = ((), ()) if error else ((label, 'auk'), (score, 1 - score))
    ood_score = status and 1 - score
    return SimpleNamespace(
        path=path, labels=labels, scores=scores, error=error, ood_score=ood_score, status=status
    )


@pytest.fixture(scope='module')
def pages(tmp_path_factory):
    """The output directory. Image i has the status i % 3, and is wrong if i is odd."""
    directory = tmp_path_factory.mktemp('pages')
    root = directory / 'private'
    root.mkdir()
    files = [str(root / f'{index}.png') for index in range(IMAGE_COUNT)]
    Image.new('RGB', (12, 8), 'teal').save(files[0])
    for file in files[1:]:
        Path(file).hardlink_to(files[0])
    labels = [index // 3 % len(CLASSES) for index in range(IMAGE_COUNT)]
    scores = np.linspace(1, 0.5, IMAGE_COUNT).tolist()

    predictions = [
        make_prediction(file, CLASSES[labels[i]], scores[i], STATUSES[i % 3])
        for i, file in enumerate(files)
    ]
    predictions.append(make_prediction(f'{root}/{MARKUP}', error=f'{root}/{MARKUP} is empty.'))
    write_prediction_page(iter(predictions), directory / 'predictions.html')

    findings = [
        AuditFinding(
            f'{MARKUP}{i}', file, ISSUE_TYPES[i % 5], CLASSES[labels[i]], '=2', 0.5, file, file
        )
        for i, file in enumerate(files)
    ]
    write_audit(findings, directory)

    outcomes = [
        Outcome(labels[i], abs(labels[i] - i % 2) or i % 2 * 2, scores[i], 0, file, i)
        for i, file in enumerate(files)
    ]
    report = ErrorReport(outcomes, CLASSES)
    nearest = NearestImages(
        [TrainingImage(MARKUP, 2, files[0])] * 3, [TrainingImage('deleted.png', 0, None)]
    )
    write_error_report(
        report,
        directory,
        str(root / 'model.pth'),
        nearest_images=dict.fromkeys(report.misclassified[:MAX_PAGE_IMAGES], nearest),
    )
    return directory


@pytest.fixture(scope='module')
def displayed(pages):
    names = ('audit', 'errors', 'predictions')
    return dict(zip(names, inspect_pages([pages / f'{name}.html' for name in names], pages)))


@pytest.mark.parametrize(
    ('name', 'notice'),
    [
        ('audit', 'the first 150 of 2,000'),
        ('errors', 'the first 60 of the 5,000'),
        ('predictions', 'the 100 largest of the 150 predicted classes'),
    ],
)
def test_a_page_is_bounded_self_contained_and_says_what_it_omits(pages, name, notice):
    page = (pages / f'{name}.html').read_text('utf-8')
    assert notice in page and 'private' not in page and '<marquee' not in page
    sources = re.findall('src="([^"]*)"', page)
    assert 300 < len(sources) <= 600 and all(source.startswith('data:') for source in sources)
    assert len(page) < 1_000_000


@pytest.mark.parametrize('name', ['audit', 'errors', 'predictions'])
def test_a_browser_shows_every_image_and_names_as_text(displayed, name):
    page = displayed[name]
    assert len(page['images']) > 300
    assert page['broken_images'] == page['broken_links'] == []
    assert page['overflows'] == [0, 0]
    assert MARKUP in page['text'] and 'marquee' not in page['tags']


def test_a_click_on_a_status_shows_only_its_images(displayed):
    page = displayed['predictions']
    filters = ['All 10,000', 'Confident 3,334', 'Uncertain 3,333', 'Unknown 3,333']
    assert list(page['images_by_filter']) == filters
    for remainder, name in enumerate(filters[1:]):
        expected = [path for path in page['images'] if int(Path(path).stem) % 3 == remainder]
        assert page['images_by_filter'][name] == expected and len(expected) >= 60


def test_the_audit_table_has_every_finding_in_order(pages):
    rows = read_csv(pages / 'audit.csv')
    assert [row['path'] for row in rows] == [f'{MARKUP}{index}' for index in range(IMAGE_COUNT)]
    assert [*rows[3].items()] == [
        *[('path', f'{MARKUP}3'), ('issue_type', 'outlier'), ('suggested_label', "'=2")],
        *[('label', "'=1+1"), ('score', '0.5000'), ('related_path', '3.png')],
    ]


def test_an_audit_without_findings_or_without_files_is_written(tmp_path):
    write_audit([], tmp_path)
    header = b'path,issue_type,suggested_label,label,score,related_path\n'
    assert (tmp_path / 'audit.csv').read_bytes() == header
    assert 'Nothing suspicious' in (tmp_path / 'audit.html').read_text('utf-8')

    name = b'm\xe9sange.jpg'.decode(errors='surrogateescape')
    write_audit([AuditFinding(name, str(tmp_path / name), 'outlier', 'tit')], tmp_path)
    (row,) = read_csv(tmp_path / 'audit.csv')
    assert [*row.values()] == [r'm\udce9sange.jpg', 'outlier', '', 'tit', '', '']
    assert 'No image file' in (tmp_path / 'audit.html').read_text('utf-8')


@pytest.mark.parametrize('count', [0, 3])
def test_predictions_without_a_status_or_a_file_are_all_listed(tmp_path, count):
    predictions = [make_prediction(f'<image {index}>') for index in range(count)]
    write_prediction_page(predictions, tmp_path / 'page.html')
    page = (tmp_path / 'page.html').read_text('utf-8')
    assert page.count('<figure') == count and ('no calibration' in page) == bool(count)


def test_a_thumbnail_is_small_upright_without_metadata_and_decoded_as_in_training(tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: 'Ada'})
    Image.new('RGB', (1200, 600), 'red').save(rotated := str(tmp_path / 'a.jpg'), exif=exif)
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(deep := str(tmp_path / 'b.png'))
    urls = encode_thumbnails([rotated, deep, None, 'missing.jpg'], {'value_range': (0, 4095)})
    contents = {file: base64.b64decode(url.partition(',')[2]) for file, url in urls.items()}
    assert contents.keys() == {rotated, deep} and b'Ada' not in contents[rotated]
    assert Image.open(io.BytesIO(contents[rotated])).size == (112, 224)
    assert np.asarray(Image.open(io.BytesIO(contents[deep]))).min() > 250


def test_paths_on_two_drives_do_not_name_the_user(monkeypatch):
    monkeypatch.setenv('HOME', '/home/user')
    paths = make_paths_relative(['/home/user/photos/a.jpg', '/media/card/b.jpg'])
    assert [*paths.values()] == ['~/photos/a.jpg', 'media/card/b.jpg']
