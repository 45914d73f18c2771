"""The default of `train_model(data=...)`, on a tiny ViT with random weights."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from fgreg_plugin import Checkpoint, UsageError, evaluate_model, predict, train_model
from fgreg_plugin.cli import main
from fgreg_plugin.engine import FGRegRunner
from fgreg_plugin.engine.frozen.features import FeatureExtractor
from fgreg_plugin.training.config_files import read_config

from ..datasets.scenes import create_arrows, create_bursts
from ..processes import run_distributed
from .helpers import read_files, read_names


@pytest.fixture(scope='module')
def weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp('weights') / 'vit.pth'
    torch.save(timm.create_model('test_vit', img_size=32, num_classes=0).state_dict(), path)
    return path


def train_frozen(data, work_dir, weights, cfg_options=(), **options):
    options = dict(backbone='test_vit', size=32, epochs=3, backbone_weights=weights) | options
    cfg_options = {'log_level': 'ERROR', 'fast.bf16': False, **dict(cfg_options)}
    return train_model(data=data, work_dir=work_dir, cfg_options=cfg_options, **options)


@pytest.fixture(scope='module')
def field(tmp_path_factory, weights):
    """(data, its files before training, result): bursts with one fault of each kind."""
    data = create_bursts(tmp_path_factory.mktemp('field') / 'data', scene_count=10, frame_count=3)
    (data / 'auk/00_1.jpg').rename(data / 'tit/outvoted.jpg')
    create_bursts(data.parent / 'extra', 1, 1, seed=1)
    (data.parent / 'extra/wren/10_0.jpg').rename(data / 'auk/single.jpg')
    shutil.copy(data / 'wren/01_0.jpg', data / 'tit/copy.jpg')
    (data / 'wren/cut.jpg').write_bytes((data / 'wren/02_0.jpg').read_bytes()[:700])
    return data, read_files(data), train_frozen(data, data.parent / 'run', weights)


@pytest.fixture
def backbone_images(monkeypatch):
    """The paths that have gone through the backbone into the cache."""
    paths, generate_rows = [], FeatureExtractor.generate_rows

    def record_rows(self, batch_paths, bar):
        paths.extend(batch_paths)
        yield from generate_rows(self, batch_paths, bar)

    monkeypatch.setattr(FeatureExtractor, 'generate_rows', record_rows)
    return paths


def read_audit(work_dir):
    with open(work_dir / 'audit.csv', encoding='utf-8-sig') as file:
        return list(csv.DictReader(file))


def get_weights(checkpoint, prefix):
    state = Checkpoint(checkpoint).content['state_dict']
    return {key.removeprefix(prefix): value for key, value in state.items() if prefix in key}


def test_the_estimate_counts_scenes_and_holds_on_fresh_images(field, weights, tmp_path):
    _, _, result = field
    summary = json.loads((result.work_dir / 'summary.json').read_text())
    assert (summary['image_count'], summary['group_count']) == (92, 31)
    low, high = summary['balanced_accuracy_interval']
    fresh = evaluate_model(result.checkpoint, data=create_bursts(tmp_path, 10, 1, seed=2))
    assert 70 < low < summary['balanced_accuracy'] < high and low < fresh.balanced_accuracy
    assert summary['accuracy'] >= summary['probe']['accuracy'] > 80
    backbone = get_weights(result.checkpoint, 'backbone.timm_model.')
    torch.testing.assert_close(backbone, dict(torch.load(weights)), atol=0, rtol=0)


def test_the_audit_names_each_fault_and_changes_no_file(field):
    data, files, result = field
    rows = read_audit(result.work_dir)
    assert {(row['path'], row['issue_type'], row['suggested_label']) for row in rows[:4]} == {
        ('tit/outvoted.jpg', 'label_error', 'auk'),
        ('tit/copy.jpg', 'label_error', 'wren'),
        ('auk/single.jpg', 'label_error', 'wren'),
        ('wren/cut.jpg', 'unreadable', ''),
    }
    (copy,) = (row for row in rows if row['issue_type'] == 'exact_duplicate')
    assert (copy['path'], copy['related_path']) == ('tit/copy.jpg', 'wren/01_0.jpg')
    assert sum(row['issue_type'] == 'near_duplicate' for row in rows) == 60
    assert read_files(data) == files and 'outvoted' in (result.work_dir / 'audit.html').read_text()


def test_a_test_uses_the_head_that_held_out_the_validation_images(field):
    data, _, result = field
    held_out = read_names(result.work_dir, 'val')
    assert len(Checkpoint(result.checkpoint).data_record.trained) == 92
    tested = evaluate_model(shutil.copy(result.checkpoint, 'alone.pth'), data=data)
    assert sorted(o.path for o in tested.errors.outcomes) == [str(data / n) for n in held_out]
    # The whole network on the images gives what the loop computed from cached features.
    key = 'loss/cross_entropy'
    assert tested.metrics[key] == pytest.approx(result.metrics[key], abs=0.02)
    options = {'test_dataloader.dataset.split': 'all'}
    assert evaluate_model('alone.pth', data=data, cfg_options=options).num_images == 92


def test_a_runner_that_trains_and_tests_scores_no_trained_image(field):
    config = read_config(field[2].work_dir / 'config.py')
    config.work_dir, key = 'again', 'loss/cross_entropy'
    runner = FGRegRunner.from_cfg(config)
    runner.train()
    assert runner.test()[key] == pytest.approx(field[2].metrics[key], abs=0.02)


def test_resuming_repeats_the_model_from_the_cache(field, tmp_path, weights, backbone_images):
    data, _, result = field
    run = shutil.copytree(result.work_dir, tmp_path / 'run')
    resumed = train_frozen(data, run, weights, resume=True)
    torch.testing.assert_close(*(get_weights(r.checkpoint, 'head.') for r in (resumed, result)))
    assert resumed.assessment.estimates == result.assessment.estimates
    data = shutil.copytree(data, tmp_path / 'corrected')
    (data / 'tit/outvoted.jpg').rename(data / 'auk/00_1.jpg')
    longer = train_frozen(data, run, weights, resume=True, epochs=4)
    assert Checkpoint(longer.checkpoint).meta['epoch'] == 4 and not backbone_images
    assert 'tit/outvoted.jpg' not in {row['path'] for row in read_audit(run)}


def test_init_from_fine_tunes_the_model_and_keeps_its_validation_images(field):
    data, _, result = field
    options = dict(init_from=result.checkpoint, epochs=1, backbone=None, size=None)
    tuned = train_frozen(data, 'tuned', None, **options)
    assert read_names(tuned.work_dir, 'val') == read_names(result.work_dir, 'val')
    assert tuned.assessment.source == 'validation_split' and tuned.metrics['accuracy/top1'] > 80
    before, after = (
        get_weights(r.checkpoint, 'backbone.timm_model.')['norm.weight'] for r in (result, tuned)
    )
    assert not torch.equal(before, after)


def test_a_given_validation_split_is_scored_and_never_trained_on(
    tmp_path, weights, backbone_images
):
    create_bursts(tmp_path / 'data/train', 5, 1)
    validation = create_bursts(tmp_path / 'data/val', 2, 1, seed=1)
    Image.effect_noise((96, 80), 200).convert('RGB').save(tmp_path / 'data/train/auk/noise.png')
    options = dict(method='plain', cfg_options={'fast.cache_gb': 0})
    first = train_frozen('data', 'first', weights, **options)
    assert (first.assessment.source, first.assessment.image_count) == ('validation_split', 6)
    assert len(backbone_images) == 22 and first.metrics['accuracy/top1'] == 100
    assert evaluate_model(first.checkpoint).num_images == 6
    (validation / 'auk/10_0.jpg').rename(validation / 'tit/wrong.jpg')
    second = train_frozen('data', 'second', weights, **options)
    torch.testing.assert_close(*(get_weights(r.checkpoint, 'head.') for r in (first, second)))
    assert second.assessment.estimates['model'].accuracy == pytest.approx(100 * 5 / 6, abs=0.01)


@pytest.mark.parametrize('fine_tune', [False, True])
def test_mirror_images_are_valid_classes(tmp_path, weights, fine_tune):
    data = create_arrows(tmp_path / 'arrows', 20)
    options = {'model.backbone.pretrained': False} if fine_tune else {}
    backbone = dict(backbone='test_resnet', backbone_weights=None, epochs=25) if fine_tune else {}
    result = train_frozen(data, 'run', weights, options, method='plain', **backbone)
    paths = sorted(create_arrows(tmp_path / 'new', 5, seed=1).glob('*/*.png'))
    labels = [prediction.labels[0] for prediction in predict(result.checkpoint, paths)]
    assert labels == [path.parent.name for path in paths]


def test_one_image_of_each_class_trains_and_claims_nothing(tmp_path, weights, capsys):
    data = create_bursts(tmp_path / 'data', 1, 1)
    arguments = ['--backbone=test_vit', '--size=32', '--epochs=1', f'--backbone-weights={weights}']
    assert main(['train', f'--data={data}', '--work-dir=run', *arguments]) == 0
    assert 'No estimate' in capsys.readouterr().out
    assert json.loads(Path('run/summary.json').read_text())['accuracy'] is None
    predictions = predict('run/model.pth', sorted(data.glob('*/*.jpg')))
    assert [prediction.labels[0] for prediction in predictions] == ['auk', 'tit', 'wren']


def test_a_validation_split_that_shares_its_sites_gives_no_estimate(tmp_path, weights, capsys):
    paths = sorted(create_bursts(tmp_path, 6, 1).glob('*/*.jpg'))
    rows = (
        f'{p},{p.parent.name},{i % 2},{"train" if i % 3 else "val"}\n' for i, p in enumerate(paths)
    )
    Path('labels.csv').write_text('path,label,group,split\n' + ''.join(rows))
    assessment = train_frozen('labels.csv', 'run', weights, method='plain').assessment
    assert (assessment.source, assessment.image_count, assessment.group_count) == (
        'cross_validation',
        12,
        2,
    )
    assert "6 images of the data's own validation" in capsys.readouterr().out


def test_a_class_of_only_unreadable_images_is_an_error(tmp_path, weights):
    data = create_bursts(tmp_path / 'data', 1, 1)
    (data / 'tit/00_0.jpg').write_bytes(b'')
    with pytest.raises(UsageError, match=r'no readable training image.*00_0.jpg is empty'):
        train_frozen(data, 'run', weights)


@pytest.mark.parametrize('options', [{'adversarial': '2/255'}, {'method': 'acad'}])
def test_a_frozen_config_refuses_what_needs_fine_tuning(field, options):
    with pytest.raises(UsageError, match=r'frozen backbone.*`fine_tune`'):
        train_model(field[2].work_dir / 'config.py', work_dir='other', **options)


def test_a_frozen_config_refuses_to_discard_the_head_of_init_from(field):
    with pytest.raises(UsageError, match='give `data`'):
        train_model(
            field[2].work_dir / 'config.py', work_dir='other', init_from=field[2].checkpoint
        )


def train_in_process(data, work_dir, weights):
    train_frozen(data, work_dir, weights, launcher='pytorch')


def test_two_processes_fit_the_model_of_one(field, tmp_path, weights):
    run_distributed(train_in_process, field[0], tmp_path / 'run', weights, process_count=2)
    summaries = [(d / 'summary.json').read_text() for d in (tmp_path / 'run', field[2].work_dir)]
    assert summaries[0] == summaries[1]
