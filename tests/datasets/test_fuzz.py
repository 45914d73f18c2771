"""Seeded corruption of each kind of annotation file gives the right result or a `UsageError`."""

import gzip
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from mmpretrain.registry import DATASETS

from fgreg_plugin import UsageError
from fgreg_plugin.datasets.saved_split import read_split

from .layouts import CAR_IMAGES, LAYOUTS, make_images, make_mat_file, write_files
from .own_files import add_classes

ROUND_COUNT = 150
INSERTIONS = [bytes([byte]) for byte in b'\0\t\n\r "#,-./019;\\|aZ\xff']
INSERTIONS += [
    text.encode() for text in ('\ufeff', '\xa0', '²', '\u2028', '9' * 5000, 'x' * 140_000)
]
USER_IMAGES = make_images('a 1.jpg', 'b.jpg', 'c.jpg', 'd.jpg')
CARS_CSV = '00001.jpg,1,2,3,4,1\n00002.jpg,1,2,3,4,174\n'
CASES = [
    *((name, files) for name, files in LAYOUTS.items() if 'CIFAR' not in name),  # it has checksums
    ('Cars', {'anno_train.csv': CARS_CSV, **CAR_IMAGES}),
    ('Cars', {'anno_train.csv': 'image;class\n00001.jpg;1\n00002.jpg;174\n', **CAR_IMAGES}),
    (
        'Cars',
        {
            'cars_annos.mat': make_mat_file(
                ('relative_im_path', ['car_ims/1.jpg', 'car_ims/2.jpg', 'car_ims/3.jpg']),
                ('class', [1, 174, 2]),
                ('test', [0, 1, 1]),
            ),
            **make_images('car_ims/1.jpg', 'car_ims/2.jpg', 'car_ims/3.jpg'),
        },
    ),
    *(
        ('LabelledImages', {'train.txt': text, **USER_IMAGES})
        for text in (
            'a 1.jpg great tit\nb.jpg auk\nc.jpg auk\nd.jpg great tit\n',
            'a 1.jpg,1\nb.jpg,2\nc.jpg,2\nd.jpg,1\n',
            'id\tlabel\na 1\ttit\nb\tauk\nc\tauk\nd\ttit\n',
            'n,path,label,split\n1,a 1.jpg,"tit, x",train\n2,b.jpg,auk,train\n3,c.jpg,auk,test\n',
        )
    ),
]


def corrupt_bytes(data, rng):
    """Insert, replace or delete one byte, or truncate `data`."""
    index, insertion = rng.randrange(len(data)), rng.choice(INSERTIONS)
    before, after = data[:index], data[index:]
    return rng.choice(
        [before + insertion + after, before + insertion + after[1:], before + after[1:], before]
    )


def reencode_text(data, rng):
    """Return the same lines with another line ending and encoding."""
    text = data.decode().replace('\n', rng.choice(['\n', '\r\n', '\r', ' \n', '\n\n']))
    return text.encode(rng.choice(['utf-8', 'utf-8-sig', 'utf-16', 'utf-16-le']))


def read_labels(name, root, split):
    """Map each image path to its label and class name."""
    options = {'split': split} if split else {}
    dataset = DATASETS.build(dict(type=name, data_root=str(root), serialize_data=False, **options))
    return {
        Path(info['img_path']): (info['gt_label'], dataset.CLASSES[info['gt_label']])
        for info in dataset.data_list
    }


@pytest.mark.parametrize(('name', 'files'), CASES, ids=[name for name, _ in CASES])
def test_corruption_affects_at_most_one_record(name, files, tmp_path):
    root, rng = write_files(tmp_path, files), random.Random(0)
    annotation_files = [root / path for path in files if path.endswith(('.txt', '.csv', '.mat'))]
    other_split = 'val' if name == 'ImageNet1K' else 'test'
    splits = [None] if 'anno_train.csv' in files else [None, other_split]
    splits = ['all'] if name == 'LabelledImages' else splits
    reference = {split: read_labels(name, root, split) for split in splits}
    for _ in range(ROUND_COUNT):
        file, split = rng.choice(annotation_files), rng.choice(splits)
        original, expected = file.read_bytes(), reference[split]
        mutate = corrupt_bytes if file.suffix == '.mat' or rng.random() < 0.8 else reencode_text
        file.write_bytes(content := mutate(original, rng))
        with suppress(UsageError):
            actual = read_labels(name, root, split)
            if mutate is reencode_text:
                assert actual == expected, content
            # Corruption may rename or renumber a class, or turn a record into another valid one.
            paths = actual if original.startswith(content) else actual | expected
            wrong = [p for p in paths if not {*actual.get(p, ())} & {*expected.get(p, ())}]
            records = {path.parent if name == 'GTOS' else path for path in wrong}
            assert len(records) <= 1, content[:1000]
        file.write_bytes(original)


def test_joined_lines_are_rejected(tmp_path):
    write_files(tmp_path, {'train.txt': 'a 1.jpg tit\nb.jpg aukc.jpg auk\n', **USER_IMAGES})
    with pytest.raises(UsageError, match=r'train\.txt:2'):
        read_labels('LabelledImages', tmp_path, 'all')


def test_corrupt_split_file_never_changes_the_split_of_an_image(tmp_path):
    root, file, rng = add_classes(tmp_path / 'x', a=3, b=3), tmp_path / 's.json', random.Random(0)
    DATASETS.build(dict(type='LabelledImages', data_root=str(root), split_file=str(file)))
    original, reference = file.read_bytes(), read_split(file)
    duplicated = [original.replace(b'a/0', b'a/2'), original.replace(b'a/2', b'a/0')]
    for content in (
        b'[' * 10**5,
        *duplicated,
        *(corrupt_bytes(original, rng) for _ in range(ROUND_COUNT)),
    ):
        file.write_bytes(content)
        with suppress(UsageError):
            entries = read_split(file)
            assert all(
                entries[name].split == reference[name].split for name in entries.keys() & reference
            )


@pytest.mark.parametrize('encode', [gzip.compress, bytes], ids=['gzipped', 'plain'])
def test_corrupt_idx_files_are_rejected_or_change_few_values(encode, tmp_path):
    pixels, labels, rng = np.arange(8, dtype=np.uint8).reshape(2, 2, 2), [3, 9], random.Random(0)
    suffix = '' if encode is bytes else '.gz'
    files = {
        f'train-images-idx3-ubyte{suffix}': np.array([2051, 2, 2, 2], '>u4').tobytes()
        + pixels.tobytes(),
        f'train-labels-idx1-ubyte{suffix}': np.array([2049, 2], '>u4').tobytes() + bytes(labels),
    }
    files = {name: encode(content) for name, content in files.items()}
    settings = dict(type='FashionMNIST', data_root=str(tmp_path), download=False)
    for _ in range(ROUND_COUNT):
        name = rng.choice(list(files))
        write_files(tmp_path, files | {name: corrupt_bytes(files[name], rng)})
        with suppress(UsageError):
            actual = DATASETS.build(settings | {'serialize_data': False}).data_list
            assert len(actual) == 2 and all(info['gt_label'] in range(10) for info in actual)
            changes = (np.array([info['img'] for info in actual]) != pixels).sum()
            changes += sum(info['gt_label'] != label for info, label in zip(actual, labels))
            assert changes <= (0 if suffix else 3)  # plain files have no checksum
