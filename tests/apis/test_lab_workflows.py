"""Heads on a config, initial weights, embeddings, and MMPretrain's scripts on our output."""

import runpy
import shutil
import sys
from pathlib import Path

import mmpretrain
import pytest
import timm
import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from PIL import Image
from safetensors.torch import save_file

import fgreg_plugin
from fgreg_plugin import Checkpoint, UsageError, evaluate_model, extract_features, load, train_model
from fgreg_plugin.cli import main
from fgreg_plugin.engine.process_state import preserve_process_state

from ..helpers import make_data_samples, make_tiny_config
from .helpers import create_images, train_tiny

FROZEN = {'optim_wrapper.optimizer.lr': 1e-20, 'optim_wrapper.optimizer.weight_decay': 0}


@pytest.mark.parametrize(
    'name', ['mmpretrain::resnet/resnet18_8xb16_cifar10.py', 'plain_r18_cifar10']
)
def test_add_head_takes_a_name_and_returns_a_config_that_dumps_and_builds(name):
    fgreg_plugin.add_head(name, 'acad+sps').dump('config.py')
    model = MODELS.build(Config.fromfile('config.py').model)
    losses = model.loss(torch.rand(2, 3, 32, 32), make_data_samples([0, 1]))
    assert losses.keys() == {'loss_mid', 'loss_high'}


def test_method_replaces_a_configs_head_and_takes_head_options(capsys):
    config = make_tiny_config('plain_digits', '', log_level='INFO')
    config.pop('work_dir')
    config.dump('mine.py')
    options = ['--method', 'sps', '--cfg-options', 'model.head.repeats=2']
    assert main(['train', 'mine.py', *options]) == 0
    assert 'SPSMidLevelHead reads backbone.' in capsys.readouterr().out
    assert load('work_dirs/mine_sps/epoch_2.pth').classifier.head.classifier.repeats == 2
    assert main(['train', 'mine.py', *options, '--resume', '--epochs', '3']) == 0
    assert evaluate_model('work_dirs/mine_sps/epoch_3.pth').num_images == 21


def test_backbone_weights_are_loaded_or_an_error(birds):
    weights = timm.create_model('test_resnet').state_dict()
    save_file(weights, 'weights.safetensors')
    trained = train_tiny(birds[0], 'run', FROZEN, backbone_weights='weights.safetensors')
    actual = load(trained.checkpoint).classifier.backbone.timm_model.state_dict()
    torch.testing.assert_close(actual['conv1.0.weight'], weights['conv1.0.weight'])
    save_file({'other.weight': torch.zeros(1)}, 'other.safetensors')
    for name in ('other.safetensors', 'missing.pth'):
        with pytest.raises(UsageError, match=name):
            train_tiny(birds[0], 'run', backbone_weights=name)


def get_class_rows(checkpoint):
    model = load(checkpoint)
    return dict(zip(model.classes, model.classifier.head.fc.weight))


def test_init_from_keeps_the_recipe_and_the_known_classes(birds, tmp_path, capsys):
    later = create_images(tmp_path / 'later', seed=1)
    (later / 'auk').rename(later / 'crow')
    options = FROZEN | {'log_level': 'ERROR'}
    trained = train_model(data=later, init_from=birds[1].checkpoint, epochs=1, cfg_options=options)
    assert 'partly forget: 1 (auk)' in capsys.readouterr().out
    before, after = get_class_rows(birds[1].checkpoint), get_class_rows(trained.checkpoint)
    assert [*after] == ['auk', 'tit', 'wren', 'crow']
    torch.testing.assert_close({name: after[name] for name in before}, before)
    assert evaluate_model(trained.checkpoint, data=birds[0]).num_excluded == 24
    assert Checkpoint(train_model(data=later, method='plain', resume=True, epochs=2).checkpoint)


def test_load_from_matches_rows_by_name_after_a_rename(birds, tmp_path):
    data = shutil.copytree(birds[0], tmp_path / 'data')
    (data / 'auk').rename(data / 'zebra finch')
    trained = train_tiny(data, 'run', FROZEN | {'load_from': str(birds[1].checkpoint)})
    before, after = get_class_rows(birds[1].checkpoint), get_class_rows(trained.checkpoint)
    assert [*after] == ['tit', 'wren', 'zebra finch']
    assert all(torch.allclose(after[name], before[name]) for name in ('tit', 'wren'))


def test_embeddings_are_the_linear_heads_input_for_any_kind_of_image(birds):
    model, paths = load(birds[1].checkpoint), sorted(birds[0].glob('auk/*.png'))
    images = torch.stack([model.preprocess(path) for path in paths])
    for source in (paths, map(Image.open, paths), images):
        logits = model.classifier.head.fc(extract_features(model, source, batch_size=4))
        torch.testing.assert_close(logits, model(images), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize('script', ['train.py', 'kfold-cross-valid.py --num-splits 2 --fold 0'])
def test_mmpretrains_scripts_run_a_generated_config(birds, script, monkeypatch):
    name, *options = script.split()
    config, split = birds[1].work_dir / 'config.py', birds[1].work_dir / 'split.json'
    options += ['--work-dir', 'run', '--cfg-options', 'train_dataloader.batch_size=4']
    monkeypatch.setattr(sys, 'argv', [name, str(config), *options])
    monkeypatch.setenv('LOCAL_RANK', '0')
    content = split.read_bytes()
    with preserve_process_state():
        runpy.run_path(Path(mmpretrain.__file__).parent / '.mim/tools' / name, run_name='__main__')
    (checkpoint,) = Path('run').rglob('epoch_1.pth')
    assert load(checkpoint).classes == ['auk', 'tit', 'wren'] and split.read_bytes() == content


def test_get_model_opens_a_generated_config_with_its_checkpoint(birds):
    model = mmpretrain.get_model(str(birds[1].work_dir / 'config.py'), str(birds[1].checkpoint))
    assert torch.equal(model.head.fc.weight, load(birds[1].checkpoint).classifier.head.fc.weight)


def test_another_config_cannot_change_the_trained_function():
    plain = make_tiny_config('plain_digits', 'run', **{'train_cfg.max_epochs': 1})
    checkpoint = train_model(plain, method='sps').checkpoint  # which sets normalize_mid
    other = make_tiny_config('sps_digits', 'run', **{'data_preprocessor.std': [50.0]})
    images = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(load(checkpoint, other)(images), load(checkpoint)(images))
    expected, actual = (evaluate_model(checkpoint, config=config) for config in (None, other))
    assert actual.metrics['loss/cross_entropy'] == pytest.approx(
        expected.metrics['loss/cross_entropy']
    )
    with pytest.raises(UsageError, match='another std'):
        train_model(other, resume=True)
