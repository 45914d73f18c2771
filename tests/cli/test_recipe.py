import pytest
import timm
import torch
from PIL import Image

from fgreg_plugin import UsageError, load
from fgreg_plugin.cli import main
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import build_runner
from fgreg_plugin.training.recipe import make_config

from ..datasets.own_files import add_classes
from ..helpers import make_tiny_config


def set_device(monkeypatch, device):
    for module in ('recipe', 'fine_tuning_recipe'):
        monkeypatch.setattr(f'fgreg_plugin.training.{module}.get_device', lambda: device)


@pytest.fixture
def config(tmp_path, monkeypatch):
    def make(side=12, images=480, device='cpu', **options):
        set_device(monkeypatch, device)
        Image.new('RGB', (side, side)).save(path := tmp_path / 'a.png')
        options = dict(method='sps', backbone=None, size=None, epochs=None) | options
        return make_config({}, ['a', 'b'], [str(path)] * images, **options)

    return make


@pytest.mark.parametrize(
    ('backbone', 'size', 'crop', 'widths', 'mean'),
    [
        ('resnet18.tv_in1k', None, 64, (256, 512), 123.675),
        ('densenet121', None, 64, (1024, 1024), 123.675),
        ('vit_tiny_patch16_224', None, 224, (192, 384), 127.5),
        ('vit_tiny_patch16_224', 64, 64, (192, 384), 127.5),
        ('swin_tiny_patch4_window7_224', 64, 64, (384, 768), 123.675),
    ],
)
def test_the_backbone_decides_widths_size_and_normalization(
    config, backbone, size, crop, widths, mean
):
    cfg = config(backbone=backbone, size=size)
    assert cfg.model.head.in_channels == widths and cfg.data_preprocessor.mean[0] == mean
    assert cfg.test_dataloader.dataset.pipeline[2].crop_size == crop


@pytest.mark.parametrize(
    ('options', 'name', 'size', 'frozen', 'epochs'),
    [
        (dict(side=300), 'dinov2', 224, 0.75, 4),
        (dict(side=28, images=50_000), 'dinov2', 84, None, 2),
        (dict(side=60, device='cuda'), 'dinov2', 126, None, 30),
        (dict(side=300, adversarial=True), 'resnet18', 224, None, 13),
    ],
)
def test_the_fine_tuning_defaults_fit_the_images_and_the_device(
    config, options, name, size, frozen, epochs
):
    cfg = config(fine_tune=True, **options)
    assert name in cfg.made_with.backbone and cfg.made_with.size == size
    assert (cfg.model.backbone.get('frozen_share'), cfg.train_cfg.max_epochs) == (frozen, epochs)


def test_each_of_several_processes_gets_a_full_batch(config, monkeypatch):
    monkeypatch.setenv('WORLD_SIZE', '2')
    cfg = config(images=17, backbone='test_resnet', fine_tune=True)
    assert cfg.train_dataloader.batch_size == 9


def test_fine_tuning_moves_each_layer_at_its_own_rate(tmp_path, monkeypatch):
    create_model = timm.create_model

    def offline(*args, pretrained=False, **kwargs):
        with torch.random.fork_rng():
            torch.manual_seed(pretrained)
            return create_model(*args, **kwargs)

    monkeypatch.setattr(timm, 'create_model', offline)
    set_device(monkeypatch, 'cpu')
    monkeypatch.setattr('fgreg_plugin.training.fine_tuning_recipe.MAX_UNFROZEN_FLOPS', 0)
    data, run = add_classes(tmp_path / 'data', a=5, b=5), tmp_path / 'run'
    tiny = ['--backbone=test_vit', '--size=32', '--epochs=3', '--cfg-options', 'log_level=ERROR']
    assert main(['train', f'--data={data}', f'--work-dir={run}', '--fine-tune', *tiny]) == 0

    start = offline('test_vit', pretrained=True, num_classes=0, img_size=32).state_dict()
    end = load(run / 'model.pth').classifier.backbone.timm_model.state_dict()
    moved = [(end[n] - start[n]).abs().max() for n in start if n.endswith('attn.qkv.weight')]
    assert not any(moved[:4])
    assert 0 < moved[4] < moved[5] < 3 * 2e-5  # a step of Adam is about as long as its rate

    cfg = read_config(str(run / 'config.py'))
    cfg.model.backbone.pretrained = False
    runner = build_runner(cfg)
    groups = runner.build_optim_wrapper(cfg.optim_wrapper).optimizer.param_groups
    assert {group['lr'] for group in groups[:-1]} == {0.001}
    assert sum(len(group['params']) for group in groups) == len(list(runner.model.parameters()))
    runner.model.backbone = torch.nn.Linear(1, 1)
    with pytest.raises(UsageError, match='TimmEncoder'):
        runner.build_optim_wrapper(cfg.optim_wrapper)


@pytest.mark.parametrize(('batch_size', 'rise'), [(2, 4), (8, 2)])
def test_the_warm_up_takes_a_tenth_of_the_steps_at_any_batch_size(tmp_path, batch_size, rise):
    options = {
        'param_scheduler': [dict(type='WarmUpLR', share=0.1, by_epoch=False)],
        'optim_wrapper.optimizer.lr': 0.01,
        'train_dataloader.batch_size': batch_size,
        'train_dataloader.dataset.indices': 80,
        'train_cfg.max_epochs': 1,
    }
    runner = build_runner(make_tiny_config('plain_digits', tmp_path, **options))
    runner.train()
    rates = runner.message_hub.get_scalar('train/lr').data[0]
    steps = range(1, 80 // batch_size + 1)
    assert list(rates) == pytest.approx([0.01 * min(step / rise, 1) for step in steps])
