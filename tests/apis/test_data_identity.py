"""A test figure never counts an image that the model has trained on."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_digits

from fgreg_plugin import Checkpoint, UsageError, attack_model, evaluate_model, train_model
from fgreg_plugin.cli import main
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import build_runner

from ..helpers import build_stock_runner
from .helpers import create_images, read_files, read_names, train_tiny


def get_tested_names(checkpoint, **options):
    outcomes = evaluate_model(checkpoint, **options).errors.outcomes
    return sorted('/'.join(Path(outcome.path).parts[-2:]) for outcome in outcomes)


@pytest.mark.parametrize('prefix', ['new_', ''], ids=['new names', "the training data's names"])
def test_a_checkpoint_alone_excludes_renamed_copies(birds, tmp_path, prefix, capsys):
    data, trained = birds
    shutil.copy(trained.checkpoint, 'model.pth')
    mixed = create_images(tmp_path / 'mixed', seed=1, prefix=prefix)
    for index, name in enumerate(read_names(trained.work_dir, 'train')[:15]):
        shutil.copy(data / name, (mixed / name).with_name(f'copy_{index}.png'))
    assert main(['test', 'model.pth', '--data-root', 'mixed', '--out', 'result.json']) == 0
    assert 'Tested 30 images; 15 excluded' in capsys.readouterr().out
    result = json.loads(Path('result.json').read_text())
    assert (result['num_images'], result['num_excluded']) == (30, 15)
    assert not Path('work_dirs').exists()


def test_resized_copies_and_edited_training_images_are_excluded(birds, tmp_path):
    data, trained = birds
    held_out = read_names(trained.work_dir, 'val')
    edited = shutil.copytree(data, tmp_path / 'edited')
    first = edited / read_names(trained.work_dir, 'train')[0]
    Image.open(first).rotate(90).save(first)
    assert get_tested_names(trained.checkpoint, data=edited) == held_out
    for path in data.glob('*/*.png'):
        Image.open(path).resize((80, 64)).save(edited / path.relative_to(data))
    assert get_tested_names(trained.checkpoint, data=edited) == held_out


def test_a_redrawn_split_excludes_the_trained_images(birds, tmp_path):
    data, trained = birds
    names = sorted(str(path.relative_to(data)) for path in data.glob('*/*.png'))
    for index, name in enumerate(names):
        target = tmp_path / 'sorted' / ('test' if index % 10 else 'train') / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data / name, target)
    expected = [name for name in read_names(trained.work_dir, 'val') if names.index(name) % 10]
    assert get_tested_names(trained.checkpoint, data='sorted') == expected
    rows = (f'{data / n},{n[:-6]},{"test" if i % 10 else "train"}\n' for i, n in enumerate(names))
    Path('labels.csv').write_text('path,label,split\n' + ''.join(rows))
    result = evaluate_model(trained.checkpoint, data='labels.csv')
    assert (result.num_images, result.num_excluded) == (len(expected), 27 - len(expected))


def test_new_images_beside_one_held_out_path_all_count(birds, tmp_path):
    data, trained = birds
    name = read_names(trained.work_dir, 'val')[0]
    shutil.copy(data / name, create_images(tmp_path / 'new', seed=1, prefix='new_') / name)
    assert evaluate_model(trained.checkpoint, data='new').num_images == 31


def test_each_model_is_tested_on_its_own_data_after_its_directory_is_reused(tmp_path):
    spring, autumn = (create_images(tmp_path / n / 'birds', seed) for seed, n in enumerate('sa'))
    held_out = read_names(train_tiny(spring, None).work_dir, 'val')
    shutil.copytree('work_dirs/birds_plain', 'renamed')
    train_tiny(autumn, None)
    (archived,) = tmp_path.glob('work_dirs/birds_plain/before_*/model.pth')
    for checkpoint in ('renamed/model.pth', archived):
        paths = [outcome.path for outcome in evaluate_model(checkpoint).errors.outcomes]
        assert sorted(paths) == [str(spring / name) for name in held_out]
    outcomes = evaluate_model('work_dirs/birds_plain/model.pth').errors.outcomes
    assert len(outcomes) == 6 and all(str(autumn) in outcome.path for outcome in outcomes)


def test_a_later_copy_of_a_validation_image_is_not_trained_on(tmp_path):
    data = create_images(tmp_path / 'data', seed=0)
    name = read_names(train_tiny(data, 'run').work_dir, 'val')[0]
    shutil.copy(data / name, (data / name).with_name('copy.png'))
    trained = train_tiny(data, 'run', resume=True, epochs=2)
    assert len(Checkpoint(trained.checkpoint).data_record.trained) == 24
    assert name in get_tested_names(trained.checkpoint)


@pytest.mark.parametrize('create_runner', [build_runner, build_stock_runner])
def test_without_a_split_file_added_files_expose_no_trained_image(birds, tmp_path, create_runner):
    data, config = (
        create_images(tmp_path / 'data', seed=0),
        read_config(birds[1].work_dir / 'config.py'),
    )
    for stage in ('train', 'val', 'test'):
        config[f'{stage}_dataloader'].dataset.update(data_root=str(data), split_file=None)
    config.work_dir = str(tmp_path / 'run')
    runner = create_runner(config.copy())
    runner.train()
    trained = {item['img_path'] for item in runner.train_dataloader.dataset.data_list}
    create_images(data, seed=1, count=30, prefix='new_')
    config.load_from = str(tmp_path / 'run' / 'epoch_1.pth')
    (runner := create_runner(config)).test()
    tested = {item['img_path'] for item in runner.test_dataloader.dataset.data_list}
    assert len(tested) == 96 and not tested & trained


def test_a_derived_run_owns_its_split_and_a_resume_never_redraws_it(tmp_path):
    data = create_images(tmp_path / 'data', seed=0)
    first = train_tiny(data, 'first').work_dir
    held_out, files = read_names(first, 'val'), read_files(first)
    create_images(data, seed=1, prefix='new_')
    second = train_model(first / 'config.py', work_dir='second').work_dir
    assert read_files(first) == files and read_names(second, 'val') == held_out
    shutil.rmtree(first)
    (second / 'split.json').unlink()
    resumed = train_model(second / 'config.py', resume=True, epochs=2)
    assert read_names(second, 'val') == get_tested_names(resumed.checkpoint) == held_out
    assert not first.exists()


def test_fine_tuning_on_namesakes_keeps_both_models_testable(birds, tmp_path):
    data, trained = birds
    files, other = read_files(trained.work_dir), create_images(tmp_path / 'other', seed=1)
    options = {'load_from': str(trained.checkpoint)}
    config = trained.work_dir / 'config.py'
    tuned = train_model(config, data_root=other, work_dir='tuned', cfg_options=options)
    assert read_files(trained.work_dir) == files
    assert evaluate_model(tuned.checkpoint).num_images == 6
    assert get_tested_names(tuned.checkpoint, data=data) == read_names(trained.work_dir, 'val')


def test_only_trained_images_is_an_error(birds, tmp_path):
    data = shutil.copytree(birds[0], tmp_path / 'data')
    for name in read_names(birds[1].work_dir, 'val'):
        (data / name).unlink()
    with pytest.raises(UsageError, match='All were trained on'):
        evaluate_model(birds[1].checkpoint, data=data)
    options = {'test_dataloader.dataset.split': 'all'}
    assert evaluate_model(birds[1].checkpoint, data=data, cfg_options=options).num_images == 24


def test_shared_files_hold_no_absolute_path(birds, tmp_path):
    data, trained = birds
    evaluate_model(trained.checkpoint, data=data, report_directory='report')
    attack_model(trained.checkpoint, data=data, output_directory='attack', eps=0.5, checks=False)
    for path in (trained.checkpoint, *tmp_path.glob('*/[!.]*.*')):
        assert str(data.parents[1]).encode() not in path.read_bytes(), path


def test_a_path_under_home_does_not_spell_the_users_name(tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path / 'alice'))
    checkpoint = train_tiny(create_images(tmp_path / 'alice' / 'birds', seed=0), 'run').checkpoint
    assert b'alice' not in checkpoint.read_bytes()
    assert evaluate_model(shutil.copy(checkpoint, 'alone.pth')).num_images == 6


def test_a_class_directory_in_another_normal_form_is_the_same_class(tmp_path):
    data = create_images(tmp_path / 'data', seed=0)
    decomposed = (data / 'auk').rename(data / 'me\u0301sange')
    checkpoint = train_tiny(data, 'run').checkpoint
    decomposed.rename(data / 'm\u00e9sange')
    assert attack_model(checkpoint, eps=0.5, checks=False).report.num_images == 6


def test_similar_new_images_with_the_same_names_are_not_excluded(tmp_path):
    def write_digits(root, start):
        for label in (0, 1):
            (root / str(label)).mkdir(parents=True)
            for index, pixels in enumerate(digits.images[digits.target == label][start:][:40]):
                Image.fromarray((pixels * 15).astype('uint8')).save(root / f'{label}/{index}.png')
        return root

    digits = load_digits()
    checkpoint = train_tiny(write_digits(tmp_path / 'old', 0), 'run').checkpoint
    assert evaluate_model(checkpoint, data=write_digits(tmp_path / 'new', 100)).num_excluded == 0


def test_reencoded_copies_in_split_directories_of_each_class_are_excluded(birds, tmp_path):
    for path in birds[0].glob('*/*.png'):
        directory = tmp_path / 'sorted' / path.parent.name / ('test' if int(path.stem) else 'train')
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f'{path.stem}.jpg', quality=90)
    expected = [name for name in read_names(birds[1].work_dir, 'val') if '/0.' not in name]
    assert evaluate_model(birds[1].checkpoint, data='sorted').num_images == len(expected)


def test_all_that_a_loader_or_the_backbone_weights_held_is_recorded(birds, tmp_path):
    data = create_images(tmp_path / 'data', seed=1)
    options = {'train_dataloader.dataset.split': 'all'}
    checkpoint = train_tiny(data, 'run', options, backbone_weights=birds[1].checkpoint).checkpoint
    assert len(Checkpoint(checkpoint).data_record.trained) == 30 + 24


def test_other_data_with_the_same_names_gets_a_split_of_its_own(birds, tmp_path):
    run = shutil.copytree(birds[1].work_dir, tmp_path / 'run')
    train_tiny(create_images(tmp_path / 'data', seed=1, count=20), run)
    assert len(read_names(run, 'val')) == 12


def test_a_label_files_paths_start_beside_it_before_the_trained_image_dir(birds, tmp_path):
    new = create_images(tmp_path / 'new', seed=1)
    rows = ''.join(f'{p.relative_to(new)},{p.parent.name}\n' for p in new.glob('*/*.png'))
    for path in ('labels.csv', 'new/labels.csv'):
        Path(path).write_text(f'path,label\n{rows}')
    checkpoint = train_tiny('labels.csv', 'run', image_dir=birds[0]).checkpoint
    assert evaluate_model(checkpoint, data='new/labels.csv').num_images == 30
    assert evaluate_model(checkpoint, data='labels.csv').num_images == 6
    assert evaluate_model(checkpoint, data='labels.csv', image_dir=new).num_images == 30
