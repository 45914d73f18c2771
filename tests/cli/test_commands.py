import csv
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import mmpretrain
import pytest
from mmengine.runner.checkpoint import CheckpointLoader
from mmengine.utils.dl_utils import misc

from fgreg_plugin.cli import main

from ..conftest import CLASS_NAMES
from ..helpers import ROOT, make_tiny_config, run
from ..processes import PROCESS_COUNT


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def test_importing_is_quiet():
    assert run(sys.executable, '-c', 'import fgreg_plugin') == ''


@pytest.mark.parametrize('name', ['acad_r18_cub', 'sps_r50_cub'])
def test_train_resume_and_test_on_cubs_layout(name, cub_root, tmp_path, capsys):
    options = ['model.backbone.pretrained=False', 'optim_wrapper.optimizer.lr=1e-4']
    # test_configs.py steps the full-size networks.
    options += ['model.backbone.model_name=test_resnet', 'model.head.in_channels=None']
    for stage in ('train', 'val', 'test'):
        pipeline = f'{stage}_dataloader.dataset.pipeline'
        options += [f'{pipeline}.1.scale=(40,40)', f'{pipeline}.2.crop_size=36']
    common = ['--data-root', cub_root, '--work-dir', tmp_path, '--cfg-options', *options]
    assert run_cli('train', name, '--auto-scale-lr', *common, 'train_cfg.max_epochs=1') == 0
    assert run_cli('train', name, '--resume', *common, 'train_cfg.max_epochs=2') == 0
    assert 'resumed epoch: 1' in capsys.readouterr().out
    checkpoint, out = tmp_path / 'epoch_2.pth', tmp_path / 'figures.json'
    meta = CheckpointLoader.load_checkpoint(str(checkpoint))['meta']
    assert meta['dataset_meta']['classes'] == CLASS_NAMES
    quick = ['test_evaluator.2.eps=0.5', 'test_evaluator.2.checks=False']
    assert run_cli('test', name, checkpoint, '--out', out, *common, *quick) == 0
    printed = capsys.readouterr().out
    for key in ('accuracy/top1', 'robustness/reliable', 'robustness/fgsm', 'robustness/pgd'):
        assert re.search(f'{key} +{json.loads(out.read_text())[key]:.4f}', printed)


def test_two_processes_train_and_give_the_metrics_of_one(tmp_path):
    options = {'model.head.acad': {}, 'custom_hooks': [dict(type='ACADHook')]}
    options |= {'train_dataloader.dataset.indices': 640, 'test_dataloader.dataset.indices': 61}
    cfg = make_tiny_config('sps_digits', tmp_path, **options, **{'test_dataloader.batch_size': 8})
    metric = dict(type='Robustness', eps=0.08, attacks=['fgsm', 'pgd'], max_images=45)
    cfg.test_evaluator = [*cfg.val_evaluator, metric]
    config, checkpoint = tmp_path / 'config.py', tmp_path / 'epoch_2.pth'
    cfg.dump(config)
    run(ROOT / 'tools/dist_train.sh', config, PROCESS_COUNT, '--amp')
    run(
        ROOT / 'tools/dist_test.sh',
        config,
        checkpoint,
        PROCESS_COUNT,
        '--out',
        tmp_path / 'two.json',
    )
    assert run_cli('test', config, checkpoint, '--out', tmp_path / 'one.json') == 0
    one, two = (json.loads((tmp_path / f'{n}.json').read_text()) for n in ('one', 'two'))
    assert 0 < one['robustness/reliable'] < one['robustness/clean']
    assert two == pytest.approx(one, rel=1e-5)


@pytest.mark.skipif(
    hasattr(misc, 'pkgutil') and not find_spec('pkg_resources'),
    reason="upstream's own script needs pkg_resources",
)
@pytest.mark.parametrize(('method', 'head'), [('acad', 'ACADClsHead'), ('sps', 'SPSMidLevelHead')])
def test_a_stock_config_gets_the_head_in_five_lines(method, head, cub_root, tmp_path):
    (text,) = re.findall(
        r"```python\n(_base_ = 'mmpretrain::.*?)```", (ROOT / 'README.md').read_text(), re.S
    )
    assert len(text.splitlines()) <= 5
    (tmp_path / 'config.py').write_text(text.replace('ACADClsHead', head))
    (cub_root / 'meta').mkdir()
    (cub_root / 'meta' / 'train.txt').write_text('../images/a folder/1.jpg 0\n' * 2)
    (cub_root / 'train').mkdir()
    script = Path(mmpretrain.__file__).parent / '.mim' / 'tools' / 'train.py'
    options = [f'train_dataloader.dataset.data_root={cub_root}', 'train_dataloader.num_workers=1']
    run(
        *(sys.executable, script, 'config.py', '--no-validate', '--work-dir', '.'),
        *('--cfg-options', 'train_cfg.max_epochs=2', *options),
        cwd=tmp_path,
    )
    weights = CheckpointLoader.load_checkpoint(str(tmp_path / 'epoch_2.pth'), 'cpu')['state_dict']
    key = 'prev_weight_grad' if method == 'acad' else 'mid.0.fc.weight'
    assert weights[f'head.classifier.{key}'].any()


def test_robustness_prints_and_writes_its_report(trained_acad, tmp_path, capsys):
    config, checkpoint = trained_acad
    arguments = [
        'robustness',
        config,
        checkpoint,
        '--work-dir',
        tmp_path,
        '--out',
        tmp_path / 'out',
    ]
    arguments += ['--eps', '26/255', '--protocol', 'paper', '--transfer-from', checkpoint]
    assert run_cli(*arguments) == 0
    printed = capsys.readouterr().out
    record = json.loads((tmp_path / 'out' / 'robustness.json').read_text())
    figures = {figure['name']: figure['accuracy'] for figure in record['figures']}
    assert f'{record["robust_accuracy"]:.2f}% robust' in printed
    assert 'Gradient masking (saturated softmax' in printed
    assert figures['reliable'] <= figures['transfer'] < figures['paper-pgd'] < figures['clean']
    with (tmp_path / 'out' / 'robustness.csv').open(encoding='utf-8-sig') as file:
        assert len(list(csv.DictReader(file))) == record['num_images'] == 61
    assert run_cli(*arguments) == 0
    assert capsys.readouterr().out == printed
    assert len(list((tmp_path / 'out' / 'progress').iterdir())) == 1, 'nothing was attacked again'


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['train', 'acad_r19'], 'acad_r18_cub'),
        (['train', 'acad_r18_cub', '--data-root', 'nowhere'], 'nowhere has no classes.txt'),
        (['test', 'acad_digits', 'none.pth'], 'none.pth does not exist'),
        (['test', 'acad_digits', __file__], 'is damaged or is not a checkpoint'),
        (['robustness', 'acad_digits', __file__, '--eps', '8'], 'write 8/255'),
    ],
)
def test_invalid_arguments_give_one_error_line(arguments, message, tmp_path, capsys):
    assert run_cli(*arguments, '--work-dir', tmp_path) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_demo_trains_and_attacks_all_three(tmp_path, capsys):
    assert run_cli('demo', '--out', tmp_path) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    rows = {line[0]: line[1:] for line in lines if line and line[0] in ('Plain', 'ACAD', 'SPS')}
    for method, row in rows.items():
        clean, fgsm, pgd, reliable = map(float, row[:4])
        assert clean > 90 > max(fgsm, pgd) >= min(fgsm, pgd) >= reliable
        assert (tmp_path / f'{method.lower()}_digits' / 'robustness.html').is_file()
    assert [row[4] for row in rows.values()] == ['none', 'saturated', 'none']


def test_no_command_rewrites_a_config_in_the_work_directory(tmp_path):
    make_tiny_config('plain_digits', tmp_path / 'run').dump(tmp_path / 'mine.py')
    assert run_cli('train', tmp_path / 'mine.py') == 0
    saved = tmp_path / 'run' / 'mine.py'
    text = saved.read_text()
    assert run_cli('test', tmp_path / 'mine.py', tmp_path / 'run' / 'epoch_2.pth') == 0
    assert run_cli('train', saved, '--resume', '--no-validate') == 0
    assert saved.read_text() == text
