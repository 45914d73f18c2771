import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.datasets import CUB

from fgreg_plugin.datasets import CUBBirds
from fgreg_plugin.datasets.annotation_files import read_id_table
from fgreg_plugin.errors import DataError

from ..conftest import CLASS_NAMES
from ..helpers import SHARED_DATA
from .layouts import get_samples


def test_classes_and_splits_come_from_the_files(cub_root):
    test = CUBBirds(cub_root, 'test')
    assert test.CLASSES == CLASS_NAMES
    assert get_samples(test) == [
        (f'{cub_root}/images/a folder/{i}.jpg', i % 3) for i in range(9, 13)
    ]
    assert len(CUBBirds(cub_root, 'train')) == 8


@pytest.mark.skipif(not (SHARED_DATA / 'cub20').is_dir(), reason='needs the real images')
@pytest.mark.parametrize(('split', 'count'), [('train', 600), ('test', 515)])
def test_real_data_matches_mmpretrain(split, count):
    dataset = CUBBirds(SHARED_DATA / 'cub20', split)
    assert (len(dataset), len(dataset.CLASSES)) == (count, 20)
    assert get_samples(dataset) == get_samples(CUB(str(SHARED_DATA / 'cub20'), split))


@given(
    table=st.dictionaries(
        st.integers(0, 999), st.from_regex(r'\w+( \w+)?', fullmatch=True), min_size=1
    ),
    separator=st.sampled_from([' ', '  ', '\t']),
    line_ending=st.sampled_from(['\n', '\r\n', '\r', ' \n\n']),
    encoding=st.sampled_from(['utf-8', 'utf-8-sig']),
)
def test_id_table_ignores_whitespace_line_endings_and_bom(
    tmp_path_factory, table, separator, line_ending, encoding
):
    path = tmp_path_factory.getbasetemp() / 'table.txt'
    path.write_bytes(
        line_ending.join(f'{key}{separator}{value}' for key, value in table.items()).encode(
            encoding
        )
    )
    assert {key: line.value for key, line in read_id_table(path).items()} == {
        str(key): value for key, value in table.items()
    }


@pytest.mark.parametrize(
    ('name', 'old', 'new', 'message'),
    [
        ('images.txt', '/3.jpg', '/x.jpg', r'images\.txt:3: the image .*x\.jpg does not exist'),
        ('images.txt', '2 a folder/2.jpg', '2', r'images\.txt:2: expected an id'),
        ('images.txt', '2 a folder/2.jpg', '1 b', r'images\.txt:2: id 1 is already used'),
        ('images.txt', '2 a folder/2.jpg', '', r'labels\.txt:2: id 2 is not in images\.txt'),
        ('image_class_labels.txt', '3 1', '3 7', r'labels\.txt:3: class 7 is not in classes'),
        ('classes.txt', '1 001', 'id name\n1 001', r'classes\.txt:1: expected an integer class id'),
        ('train_test_split.txt', '4 1', '4 yes', r'split\.txt:4: expected 0'),
    ],
)
def test_invalid_line_is_reported_with_its_location(cub_root, name, old, new, message):
    (cub_root / name).write_text((cub_root / name).read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        CUBBirds(cub_root)


def test_missing_data_error_shows_the_layout(tmp_path):
    with pytest.raises(DataError, match=r'`data_root`.*images/.*caltech'):
        CUBBirds(tmp_path)
