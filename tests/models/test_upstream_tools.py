"""The shipped configs under MMPretrain's own tools, and layer features under torch's."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mmpretrain
import pytest
import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from fgreg_plugin import PixelModel
from fgreg_plugin.models import add_head, reset_default_class_count
from fgreg_plugin.training.config_files import CONFIG_DIR
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_data_samples, make_tiny_config

TOOLS = Path(mmpretrain.__file__).parent / '.mim' / 'tools'
CLASS_COUNTS = dict(
    aircraft=100, cars=196, cifar10=10, cifar100=100, cub=200, digits=10, fmnist=10, food101=101
) | dict(gtos=39, imagenet=1000, mit67=67, nabirds=555)


def run_tool(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, 'argv', [name, *map(str, arguments)])
        patch.setenv('LOCAL_RANK', '0')  # which the scripts set
        runpy.run_path(str(TOOLS / name), run_name='__main__')


def test_every_config_that_names_a_dataset_has_its_class_count():
    files = [file for file in CONFIG_DIR.glob('*.py') if '_base_/datasets' in file.read_text()]
    assert len(files) > 20
    for file in files:
        config = Config.fromfile(file, format_python_code=False)
        (dataset,) = CLASS_COUNTS.keys() & file.stem.split('_')
        assert config.model.head.num_classes == CLASS_COUNTS[dataset], file.name
        reset_default_class_count(config)
        assert 'num_classes' not in config.model.head and 'default_num_classes' not in config


def test_runner_replaces_the_default_class_count_by_the_datas(tmp_path):
    options = {'default_num_classes': 200, 'model.head.num_classes': 200}
    assert (
        build_runner(make_tiny_config('acad_digits', tmp_path, **options)).model.head.num_classes
        == 10
    )


def test_get_flops_builds_a_shipped_config(capsys):
    run_tool('analysis_tools/get_flops.py', CONFIG_DIR / 'sps_r18_cub_cpu.py', '--shape', 32)
    # ResNet-18 without its classifier, the 1x1 convolution, and two classifiers of 200 classes.
    parameter_count = 11_176_512 + 257 * 256 + 257 * 200 + 513 * 200
    assert f'Params: {parameter_count / 1e6:.3f}M' in capsys.readouterr().out


def test_k_fold_script_trains_a_shipped_config(tmp_path):
    options = ['train_cfg.max_epochs=1', 'train_dataloader.dataset.indices=64', 'log_level=ERROR']
    arguments = '--num-splits', 2, '--fold', 0, '--work-dir', tmp_path, '--cfg-options', *options
    run_tool('kfold-cross-valid.py', CONFIG_DIR / 'acad_digits.py', *arguments)
    assert (tmp_path / 'fold0' / 'epoch_1.pth').is_file()


@pytest.fixture
def vit_classifier():
    arch = dict(embed_dims=24, num_layers=3, num_heads=2, feedforward_channels=16)
    backbone = dict(type='VisionTransformer', arch=arch, img_size=32, patch_size=8)
    config = Config(dict(model=dict(type='ImageClassifier', backbone=backbone)))
    return MODELS.build(add_head(config, 'sps', num_classes=3).model)


def test_layer_features_are_exported_and_thread_safe(vit_classifier):
    model, batches = PixelModel(vit_classifier).eval(), torch.rand(16, 2, 3, 32, 32)
    expected = [*map(model, batches)]
    with ThreadPoolExecutor(4) as executor:
        torch.testing.assert_close([*executor.map(model, batches)], expected)
    exported = torch.export.export(model, (batches[0],)).module()
    torch.testing.assert_close(exported(batches[1]), expected[1])


@pytest.mark.parametrize('fullgraph', [False, True])
def test_layer_features_compile(vit_classifier, fullgraph):
    for layer in vit_classifier.backbone.layers if fullgraph else ():
        for module in (layer.attn.out_drop, layer.ffn.dropout_layer):
            module.drop_prob = 0.0  # MMPretrain's is a NumPy number, which breaks the graph
    torch.compiler.reset()
    compiled = torch.compile(vit_classifier.extract_feat, backend='eager', fullgraph=fullgraph)
    for images in torch.rand(2, 2, 3, 32, 32):
        torch.testing.assert_close(compiled(images), vit_classifier.extract_feat(images))


def test_mid_gradient_reaches_the_blocks_before_its_layer_once_released(vit_classifier):
    vit_classifier.head.classifier.set_progress(1.0)
    vit_classifier.loss(torch.rand(2, 3, 32, 32), make_data_samples([0, 1]))['loss_mid'].backward()
    has_gradient = [layer.ln1.weight.grad is not None for layer in vit_classifier.backbone.layers]
    gradient = vit_classifier.backbone.layers[2].ln1.weight.grad
    assert has_gradient[:2] == [True, True] and (gradient is None or not gradient.any())
