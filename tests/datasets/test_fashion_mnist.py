import gzip
import struct

import numpy as np
import pytest
from mmpretrain.registry import DATASETS

from fgreg_plugin.errors import DataError

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)


def write_split(root, prefix, rows, suffix):
    encode = gzip.compress if suffix else bytes
    images = struct.pack('>4I', 2051, len(rows), 28, 28) + PIXELS[rows].tobytes()
    (root / f'{prefix}-images-idx3-ubyte{suffix}').write_bytes(encode(images))
    labels = struct.pack('>2I', 2049, len(rows)) + bytes(rows)
    (root / f'{prefix}-labels-idx1-ubyte{suffix}').write_bytes(encode(labels))


def build_dataset(root, split):
    return DATASETS.build(
        dict(type='FashionMNIST', data_root=str(root), split=split, download=False)
    )


@pytest.mark.parametrize('suffix', ['', '.gz'])
def test_split_selects_the_test_set_without_test_mode(suffix, tmp_path):
    write_split(tmp_path, 'train', [0, 1, 2], suffix)
    write_split(tmp_path, 't10k', [3, 4], suffix)
    assert build_dataset(tmp_path, 'train').get_gt_labels().tolist() == [0, 1, 2]
    assert build_dataset(tmp_path, 'test').get_gt_labels().tolist() == [3, 4]
    assert np.array_equal(build_dataset(tmp_path, 'test').get_data_info(1)['img'], PIXELS[4])
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize('suffix', ['', '.gz'])
def test_missing_or_truncated_file_is_reported(suffix, tmp_path):
    with pytest.raises(DataError, match=r't10k-images.*zalandoresearch'):
        build_dataset(tmp_path, 'test')
    write_split(tmp_path, 't10k', [3, 4], suffix)
    path = tmp_path / f't10k-images-idx3-ubyte{suffix}'
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=f'{path.name} is damaged'):
        build_dataset(tmp_path, 'test')


def test_test_mode_selects_the_split_by_default(tmp_path):
    write_split(tmp_path, 't10k', [3, 4], '')
    config = dict(type='FashionMNIST', data_root=str(tmp_path), test_mode=True, download=False)
    assert DATASETS.build(config).get_gt_labels().tolist() == [3, 4]
