import os

import pytest

from fgreg_plugin import files
from fgreg_plugin.datasets.dataset_index import read_dataset_index
from fgreg_plugin.errors import DataError
from fgreg_plugin.images import image_files
from fgreg_plugin.images.image_files import OWN_OUTPUT, RESERVED, UNREADABLE, list_images

from .layouts import JPEG, write_files
from .own_files import add_classes, add_images


def read_splits(root):
    return {sample.name: sample.split for sample in read_dataset_index(str(root)).samples}


def read_skipped_names(root, reason):
    return [os.path.relpath(p, root) for p in read_dataset_index(str(root)).skipped_paths[reason]]


@pytest.mark.parametrize(
    ('directory', 'expected'),
    [
        ('test_images', 'test'),
        ('TestSet', 'test'),
        ('Validation data', 'val'),
        ('dev', 'val'),
        ('val2017', 'val'),
        ('held-out', 'test'),
        ('site 1/test', 'test'),
        ('train/val', 'val'),
        ('train_images', 'train'),
        ('test_tube', 'train'),
        ('contest', 'train'),
        ('invalid', 'train'),
    ],
)
@pytest.mark.parametrize('prefix', ['', 'train/'])
def test_subdirectory_of_a_class_is_a_split_only_if_named_as_one(
    tmp_path, prefix, directory, expected
):
    names = [f'{prefix}{name}.png' for name in ('a/1', 'b/1', f'b/{directory}/2')]
    splits = read_splits(add_images(tmp_path, *names))
    assert [splits[name] for name in names] == ['train', 'train', expected]


def test_classes_may_have_the_names_of_splits(tmp_path):
    names = 'bus/1.png', 'test_tube/test_tube/1.png', 'train/train_images/1.png', 'valid/1.png'
    add_images(tmp_path, *names, 'train/test_images/1.png')
    expected = dict.fromkeys(names, 'train') | {'train/test_images/1.png': 'test'}
    assert read_splits(tmp_path) == expected


@pytest.mark.parametrize(
    ('names', 'message'),
    [
        ('a/1 b/1 test/a/2', "'test' may be a held-out split"),
        ('train/a/1 train/b/1 train/val_set/b/2', "'val_set' may be a held-out split"),
        ('a/1 b/1 a/test_night/2 b/test_night/2', "'test_night' may be a held-out split"),
        ('train/a/1 train/b/1 more/a/1', 'more is beside a training directory'),
        ('train/cat.1 test1/1', 'named for a split, not a class'),
        ('1', 'no labelled image.*outside a class directory'),
        ('a/1 e\u0301/1 \xe9/1', 'named \xe9/1.png, in different Unicode forms'),
    ],
)
def test_ambiguous_layout_is_rejected_by_name(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read_splits(add_images(tmp_path, *(f'{name}.png' for name in names.split())))


@pytest.mark.parametrize('prefix', ['', 'train/'])
def test_own_output_is_not_data(tmp_path, prefix):
    expected = read_splits(add_images(tmp_path, f'{prefix}a/1.png', f'{prefix}b/1.png'))
    outputs = ['heat_maps/1.png', f'{prefix}a/plot.png', 'work_dirs/plot.png']
    for name in outputs:
        files.write_output(tmp_path / name, JPEG)
    assert read_splits(tmp_path) == expected
    assert set(read_skipped_names(tmp_path, OWN_OUTPUT)) == set(outputs)
    assert RESERVED not in read_dataset_index(str(tmp_path)).skipped_paths

    add_images(tmp_path, f'{prefix}a/plot.png')  # the user's own image replaces the plot
    assert read_splits(tmp_path) == expected | {f'{prefix}a/plot.png': 'train'}


def test_output_records_are_read_only_beside_a_record_directory(tmp_path, monkeypatch):
    checked_paths = []
    monkeypatch.setattr(image_files, 'is_own_output', checked_paths.append)
    (add_classes(tmp_path, a=3, b=1) / 'b/.fgreg').mkdir()
    assert len(list_images(tmp_path)[0]) == 4
    assert checked_paths == [str(tmp_path / 'b/0.png')]


def test_gallery_without_output_records_is_not_data(tmp_path):
    panels = ['maps/0001_my_bird-1.1.grad_cam.png', 'maps/0001_my_bird-1.2.parts.png']
    write_files(add_images(tmp_path, *panels, 'a/0001_x.1.parts.png'), {'maps/index.html': ''})
    assert read_dataset_index(str(add_classes(tmp_path, b=1))).classes == ['a', 'b']
    assert read_skipped_names(tmp_path, OWN_OUTPUT) == panels


@pytest.mark.parametrize('marker', ['.training.lock', 'last_checkpoint', '.fgreg/config.py'])
def test_work_directory_is_not_a_class_or_a_split(tmp_path, marker):
    add_images(add_classes(tmp_path, a=1, b=1), 'train_run/vis_data/1.png')
    write_files(tmp_path, {f'train_run/{marker}': ''})
    assert read_dataset_index(str(tmp_path)).classes == ['a', 'b']
    assert read_skipped_names(tmp_path, RESERVED) == ['train_run']


def test_skipped_directories_are_named_if_they_hold_images(tmp_path):
    add_classes(tmp_path, **dict.fromkeys(['.22 LR', '.308 Win', '9mm', 'work_dirs', 'x'], 2))
    write_files(tmp_path, {'.git/HEAD': '', '__MACOSX/x/._0.png': ''})
    assert read_dataset_index(str(tmp_path)).classes == ['9mm', 'x']
    assert read_skipped_names(tmp_path, RESERVED) == ['.22 LR', '.308 Win', 'work_dirs']


@pytest.mark.parametrize('prefix', ['', 'train/'])
def test_unreadable_directories_and_link_cycles_are_skipped(tmp_path, monkeypatch, prefix):
    scandir = os.scandir

    def scandir_with_denial(path):  # chmod has no effect on root
        if os.path.basename(path) == 'lost+found':
            raise PermissionError(13, 'Permission denied', path)
        return scandir(path)

    expected = read_splits(add_images(tmp_path, f'{prefix}a/1.png', f'{prefix}b/1.png'))
    (tmp_path / 'lost+found').mkdir()
    (tmp_path / 'self').symlink_to('self')
    (tmp_path / 'here').symlink_to('.')
    monkeypatch.setattr(os, 'scandir', scandir_with_denial)
    assert read_splits(tmp_path) == expected
    assert read_skipped_names(tmp_path, UNREADABLE) == ['here', 'lost+found', 'self']
    assert list(map(len, list_images(tmp_path))) == [2, 3]


def test_renaming_a_class_from_nfd_to_nfc_keeps_names_and_labels(tmp_path):
    add_images(tmp_path, 'e\u0301/u\u0308.png', 'b/1.png')
    before = read_dataset_index(str(tmp_path), classes=['\xe9', 'b'])
    (tmp_path / 'e\u0301').rename(tmp_path / '\xe9')
    after = read_dataset_index(str(tmp_path), classes=['e\u0301', 'b'])
    for samples, classes, _ in (before, after):
        assert classes == ['\xe9', 'b']
        assert (samples[1].name, samples[1].label) == ('\xe9/\xfc.png', '\xe9')
    assert os.path.isfile(after.samples[1].path)


def test_latin_1_directory_name_is_a_class(tmp_path):
    name = os.fsdecode(b'caf\xe9')
    write_files(tmp_path, {f'{name}/1.jpg': JPEG, 'b/1.jpg': JPEG})
    assert read_dataset_index(str(tmp_path)).classes == ['b', name]
    with pytest.raises(DataError, match=r"`classes`: 'caf\\udce9'"):
        read_dataset_index(str(tmp_path), classes=['a', 'b'])
