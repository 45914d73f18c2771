import shutil

import torch
from filelock import FileLock

from fgreg_plugin.training.config_files import read_config

from ..datasets.own_files import add_classes
from .test_own_data import QUICK, run_cli

TINY = ('--backbone', 'test_resnet', '--size', 32, '--epochs', 1, '--cfg-options', *QUICK)


def test_an_adversarial_run_has_its_own_directory_model_and_radius(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = add_classes(tmp_path / 'data', a=12, b=12)
    train = ('train', '--data', data, *TINY, 'default_hooks.adversarial.noise=1.5')
    assert run_cli(*train, '--adversarial', '2/255', '--seed', 7) == 0
    (run,) = tmp_path.glob('work_dirs/data_*_adversarial')
    cfg = read_config(str(run / 'config.py'))
    assert cfg.randomness.seed == 7
    assert cfg.default_hooks.adversarial == dict(
        type='AdversarialHook', eps='2/255', noise=1.5, warmup=0.1
    )
    weights = (torch.load(run / name)['state_dict'] for name in ('model.pth', 'best_robust.pth'))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert run_cli(*train, '--adversarial', '4/255', '--resume') == 2
    assert 'has --adversarial 2/255' in capsys.readouterr().err

    assert run_cli('robustness', run / 'model.pth', '--max-images', 1, '--no-checks') == 0
    printed = capsys.readouterr().out
    assert 'at Linf 2/255' in printed and 'Note' not in printed  # a column that would be empty
    assert run_cli('plot', run, '--out', 'curves.svg') == 0
    assert 'probe/pgd' in (tmp_path / 'curves.svg').read_text()


def test_deleted_validation_images_are_named_as_the_cause(tmp_path, capsys):
    add_classes(tmp_path / 'data' / 'train', a=3, b=3)
    add_classes(tmp_path / 'data' / 'val', c=1).joinpath('c').rename(tmp_path / 'data/val/a')
    command = ('train', '--data', tmp_path / 'data', '--work-dir', tmp_path / 'run', *TINY)
    assert run_cli(*command) == 0
    shutil.rmtree(tmp_path / 'data' / 'val')
    assert run_cli(*command) == 0
    assert 'split.json are gone' in capsys.readouterr().out


def test_a_rejected_second_run_does_not_change_the_split(tmp_path):
    def train(name):
        data = add_classes(tmp_path / name, **{f'{name}1': 3, f'{name}2': 3})
        return run_cli('train', '--data', data, '--work-dir', tmp_path / 'run', *TINY)

    assert train('a') == 0
    split = (tmp_path / 'run' / 'split.json').read_bytes()
    with FileLock(tmp_path / 'run' / '.training.lock'):  # as another process would hold it
        assert train('b') == 2
    assert (tmp_path / 'run' / 'split.json').read_bytes() == split
