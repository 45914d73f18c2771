import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fgreg_plugin import UsageError
from fgreg_plugin.datasets import LabelledImages
from fgreg_plugin.datasets.dataset_index import read_dataset_index
from fgreg_plugin.datasets.groups import (
    assign_folds,
    balance_classes,
    compute_group_weights,
    find_group_column,
)
from fgreg_plugin.datasets.near_duplicates import find_similar_pairs

from .own_files import add_classes
from .scenes import create_arrows, create_bursts, create_camera_frames, draw_scene, save_frame


def list_names(root, split, **options):
    return [sample.name for sample in LabelledImages(root, split, **options).samples]


def write_table(root, header, get_value):
    paths = sorted(root.glob('*/*.png'))
    rows = (f'{p.relative_to(root)},{p.parent.name},{get_value(p)}\n' for p in paths)
    (root / 'labels.csv').write_text(f'path,label,{header}\n' + ''.join(rows), 'utf-8')
    return root / 'labels.csv'


def test_scenes_are_exactly_the_bursts_and_none_is_split(tmp_path):
    dataset = LabelledImages(create_bursts(tmp_path, scene_count=5, frame_count=6))
    members = defaultdict(set)
    for name, record in dataset.saved.records.items():
        members[record.scene].add((name.split('_')[0], record.split))
    assert len(members) == 15 and all(len(bursts) == 1 for bursts in members.values())
    assert len(dataset) == 3 * 4 * 6


def test_one_design_in_another_color_is_no_duplicate(tmp_path):
    paths = [tmp_path / f'{index}.jpg' for index in range(3)]
    for path, tint in zip(paths, [(70, 0, 0), (0, 70, 0), (70, 0, 0)]):
        save_frame(draw_scene(np.random.default_rng(0), tint), path, np.random.default_rng(tint))
    assert find_similar_pairs(paths, None) == [(0, 2)]


def test_lookalike_classes_are_still_validated_and_tested(tmp_path):
    create_arrows(tmp_path / 'train', 10)
    create_arrows(tmp_path / 'test', 4, seed=1)
    dataset = LabelledImages(tmp_path, 'test')
    assert dataset.saved.has_lookalikes and len(dataset) >= 7
    assert len(list_names(tmp_path, 'val')) == 4


def test_a_frame_of_a_training_scene_is_not_tested(tmp_path):
    create_bursts(tmp_path / 'train', 4, 2)
    create_bursts(tmp_path / 'val', 1, 1, seed=1)
    create_bursts(tmp_path / 'test', 1, 1, seed=2)
    for split, label in (('val', 'auk'), ('test', 'tit')):
        shutil.move(tmp_path / f'train/{label}/00_1.jpg', tmp_path / split / label)
    for split in ('val', 'test'):
        dataset = LabelledImages(tmp_path, split)
        assert (len(dataset), dataset.excluded_count) == (3, 1)


@pytest.mark.parametrize('counts', [{'empty': 4, 'red': 2, 'blue': 2}, {'empty': 6, 'red': 1}])
def test_a_fixed_cameras_frames_are_split_together_but_are_no_duplicates(tmp_path, counts):
    records = LabelledImages(create_camera_frames(tmp_path, 5, counts)).saved.records
    assert len({(name.split('/')[1][0], record.split) for name, record in records.items()}) == 5
    keys = Counter(record.duplicate_key for record in records.values())
    assert all(keys[r.duplicate_key] == 1 for name, r in records.items() if 'empty' not in name)


def test_a_new_group_column_redraws_the_split_and_holds_out_a_small_site(tmp_path):
    root, options = add_classes(tmp_path / 'data', a=15, b=15), {'split_file': tmp_path / 's.json'}
    table = write_table(root, 'site', lambda path: 'large' if int(path.stem) > 1 else path.stem)
    list_names(table, 'train', **options)
    assert len(list_names(table, 'train', group_column='site', **options)) == 26


def test_a_later_frame_follows_its_scene_into_validation(tmp_path):
    root, options = create_bursts(tmp_path / 'data', 5, 2), {'split_file': tmp_path / 'split.json'}
    for path in root.glob('*/*_1.jpg'):
        path.rename(path.with_suffix('.later'))
    list_names(root, 'train', **options)
    held_out = list_names(root, 'val', **options)
    for path in root.glob('*/*.later'):
        path.rename(path.with_suffix('.jpg'))
    expected = {name.replace('_0', frame) for name in held_out for frame in ('_0', '_1')}
    assert set(list_names(root, 'val', **options)) == expected


def test_a_group_column_holds_out_whole_sites(tmp_path):
    sites = ['Marsh', 'ridge', 'coast', 'farm', 'wood', ' marsh', 'RIDGE', 'coast', 'farm', 'wood']
    table = write_table(
        add_classes(tmp_path, a=10, b=10), 'Lieu_étudié', lambda p: sites[int(p.stem)]
    )
    held_out = list_names(table, 'val', group_column='lieu étudié')
    assert len(held_out) == 4 and len({int(name[2]) % 5 for name in held_out}) == 1
    with pytest.raises(UsageError, match=r"'site' is no column.*Lieu_étudié"):
        list_names(table, 'val', group_column='site')


@pytest.mark.parametrize(
    ('get_value', 'expected'),
    [(lambda path: path.stem, 'Group ID'), (lambda path: path.parent.name == 'a', None)],
    ids=['individuals', 'families of classes'],
)
def test_a_column_named_group_is_used_unless_it_follows_the_classes(tmp_path, get_value, expected):
    table = write_table(add_classes(tmp_path, a=2, b=2, c=2), 'Group ID', get_value)
    assert find_group_column(read_dataset_index(str(table)).samples) == expected


def test_missing_group_values_join_nothing(tmp_path):
    table = write_table(
        add_classes(tmp_path, a=10, b=10), 'group', lambda p: ('', 'NA')[p.stem < '5']
    )
    assert list_names(table, 'val', group_column='group') == list_names(table, 'val')


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1, max_size=60))
def test_folds_keep_groups_whole_and_weights_equalize_the_classes(pairs):
    groups, labels = np.array(pairs).T
    folds = assign_folds(groups, labels, groups == 0)
    assert len(set(zip(groups, folds))) == len(set(groups))
    assert 0 not in groups or ((folds == 0) == (groups == 0)).all()
    totals = np.bincount(labels, balance_classes(compute_group_weights(groups), labels))
    assert totals[totals > 0] == pytest.approx(len(set(groups)) / len(set(labels)))


def test_folds_are_stratified():
    labels = np.repeat([0, 1, 2], [20, 10, 5])
    folds = assign_folds(np.arange(35), labels, np.zeros(35, bool))
    expected = {(fold, label): count for fold in range(5) for label, count in enumerate([4, 2, 1])}
    assert Counter(zip(folds, labels)) == expected
