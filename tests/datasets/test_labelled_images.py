import shutil
from collections import Counter
from pathlib import Path

import pytest

from fgreg_plugin import UsageError
from fgreg_plugin.datasets import LabelledImages

from .own_files import add_classes, add_images


def labels(root, split='train', **options):
    """Each image's path under `root`, with its label."""
    data = LabelledImages(root, split, serialize_data=False, **options).data_list
    return {Path(item['img_path']).relative_to(root).as_posix(): item['gt_label'] for item in data}


@pytest.mark.parametrize(('train', 'val'), [('train', 'val'), ('Training set', 'valid')])
def test_splits_share_one_table_by_name(tmp_path, train, val):
    add_images(tmp_path, *(f'{train}/{name}/1.png' for name in 'abc'), f'{val}/c/2.png')
    assert list(labels(tmp_path).values()) == [0, 1, 2]
    assert labels(tmp_path, 'val') == labels(tmp_path, 'test') == {f'{val}/c/2.png': 2}


def test_a_test_directory_never_validates(tmp_path):
    add_images(add_classes(tmp_path / 'train', a=5, b=5).parent, 'test/a/9.png')
    assert [name[:7] for name in labels(tmp_path, 'val')] == ['train/a', 'train/b']
    assert labels(tmp_path, 'test') == {'test/a/9.png': 0}


def test_train_may_be_a_class_and_splits_may_lie_inside_classes(tmp_path):
    assert LabelledImages(add_classes(tmp_path / 'x', bus=1, train=1)).CLASSES == ('bus', 'train')
    root = add_images(tmp_path / 'y', 'a/train/1.png', 'b/train/1.png', 'b/val/1.png')
    assert labels(root, 'val') == {'b/val/1.png': 1}


def test_given_classes_bind_by_name(tmp_path):
    add_classes(tmp_path, a=1, b=1, c=1)
    assert labels(tmp_path, classes=['c', 'b', 'a']) == {'a/0.png': 2, 'b/0.png': 1, 'c/0.png': 0}
    with pytest.raises(UsageError, match="`classes`: 'c'"):
        labels(tmp_path, classes=['a', 'b'])


def test_numbers_are_in_order_and_accents_have_one_form(tmp_path):
    add_classes(tmp_path, **dict.fromkeys(['1', '2', '10', 'e\u0301 x', '山雀'], 1))
    assert LabelledImages(tmp_path).CLASSES == ('1', '2', '10', 'é x', '山雀')


def test_the_split_is_stratified_seeded_and_keeps_copies_together(tmp_path):
    add_classes(tmp_path, a=20, b=10, c=2, d=1, e=1)
    shutil.copy(tmp_path / 'e/0.png', tmp_path / 'e/copy.png')
    train, val = labels(tmp_path), labels(tmp_path, 'val')
    assert Counter(val.values()) == {0: 4, 1: 2, 2: 1}
    assert len(train) == 28 and not train.keys() & val.keys()
    assert labels(tmp_path, 'val') == val != labels(tmp_path, 'val', split_seed=1)


def test_a_saved_split_holds_when_files_are_added_and_the_data_moves(tmp_path):
    root, saved = add_classes(tmp_path / 'data', a=10, b=10), {'split_file': tmp_path / 's.json'}
    train, val = labels(root, **saved), labels(root, 'val', **saved)
    root = add_classes(root, a=30, b=30).rename(tmp_path / 'moved')
    assert labels(root, 'test', **saved).keys() == labels(root, 'all').keys() - train.keys()
    assert len(labels(root, **saved)) == len(train) + 40
    assert labels(root, 'val', **saved) == val
    other = add_images(tmp_path / 'other', 'b/new1.png', 'b/new2.png')
    assert list(labels(other, 'test', classes=['a', 'b'], **saved).values()) == [1, 1]


def test_the_test_split_identifies_images_by_content(tmp_path):
    root, saved = add_classes(tmp_path / 'data', a=5, b=5), {'split_file': tmp_path / 's.json'}
    with pytest.raises(UsageError, match=r's.json is missing.*split=all'):
        labels(root, 'test', **saved)
    labels(root, **saved)
    held_out = labels(root, 'val', **saved)
    for image in list(root.glob('*/*.png')):
        image.rename(image.with_suffix('.x.png'))
    assert {name.replace('.x', '') for name in labels(root, 'test', **saved)} == held_out.keys()

    same_names = add_classes(tmp_path / 'other', c=5, d=5)
    (same_names / 'c').rename(same_names / 'a')
    (same_names / 'd').rename(same_names / 'b')
    assert len(labels(same_names, 'test', **saved)) == 10


def test_files_damaged_since_the_last_check_are_named(tmp_path):
    root, saved = add_classes(tmp_path / 'data', a=3, b=3), {'split_file': tmp_path / 's.json'}
    labels(root, **saved)
    (root / 'a/0.png').write_bytes(b'')
    (root / 'b/1.png').write_bytes((root / 'b/1.png').read_bytes()[:99])
    (root / 'b/link.png').symlink_to('gone.png')
    with pytest.raises(UsageError, match=r'(?s)3 of .*a/0.png is empty.*b/1.png.*b/link.png'):
        labels(root, **saved)


def test_the_trained_split_is_the_recorded_one_and_writes_nothing(tmp_path):
    root, file = add_classes(tmp_path / 'data', a=5, b=5), tmp_path / 'split.json'
    trained, record = labels(root, split_file=file), file.read_bytes()
    assert labels(root, 'trained') == trained and len(trained) == 8
    add_images(root, 'a/new.png')
    assert labels(root, 'trained', split_file=file) == trained
    assert file.read_bytes() == record
