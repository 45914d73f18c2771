import json
from copy import deepcopy
from functools import cache

import pytest
import timm
import torch
from mmengine.optim import build_optim_wrapper
from mmpretrain.registry import DATASETS, METRICS, MODELS, TRANSFORMS

from fgreg_plugin.cli import main
from fgreg_plugin.training.config_files import list_shipped_configs, read_config

from ..datasets.layouts import LAYOUTS, accept_any_cifar, write_files
from ..helpers import make_data_samples

# Of the backbone and the head. Every other dataset fine-tunes, at 0.001 and 0.01.
SCRATCH_RATE = {'digits': 0.02, 'fmnist': 0.02, 'cifar10': 0.02, 'cifar100': 0.02, 'imagenet': 0.1}
read_cached_config = cache(read_config)


@pytest.fixture(scope='module')
def stepped():
    return set()


@pytest.fixture(scope='module')
def create_cached_network():
    """`timm.create_model` with a cache: copying a network is much faster than initializing it."""
    networks, create_model = {}, timm.create_model

    def create_network(*args, **kwargs):
        if (key := repr((args, kwargs))) not in networks:
            networks[key] = create_model(*args, **kwargs)
        return deepcopy(networks[key])

    return create_network


@pytest.mark.parametrize('name', list_shipped_configs())
def test_each_config_builds_and_each_distinct_model_steps_at_the_papers_rates(
    name, stepped, create_cached_network, monkeypatch
):
    monkeypatch.setattr(timm, 'create_model', create_cached_network)
    cfg, dataset = read_cached_config(name), name.removesuffix('_cpu').split('_')[-1]
    train, test = cfg.train_dataloader.dataset, cfg.test_dataloader.dataset
    val = (cfg.val_dataloader or cfg.test_dataloader).dataset
    assert val == test and train.type == test.type and train.type in DATASETS
    assert train.split.startswith('train')
    assert test.split == ('val' if dataset == 'imagenet' else 'test')
    assert all(TRANSFORMS.build(step) for step in train.pipeline + test.pipeline)
    assert 'robustness' in [METRICS.build(metric).prefix for metric in cfg.test_evaluator]
    assert ('ACADHook' in str(cfg.get('custom_hooks'))) == name.startswith('acad')

    rate = SCRATCH_RATE.get(dataset)
    key = repr((cfg.model, cfg.optim_wrapper, rate))
    if key in stepped:
        return
    stepped.add(key)
    head = cfg.model.head | {'num_classes': 3}
    model = MODELS.build(cfg.model | {'head': head, 'data_preprocessor': cfg.data_preprocessor})
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    size = 75 if 'inception' in name else 28 if dataset == 'fmnist' else 32
    images = torch.randint(256, (2, len(cfg.data_preprocessor.mean), size, size), dtype=torch.uint8)
    losses = model.train_step(
        {'inputs': images, 'data_samples': make_data_samples([0, 2])}, wrapper
    )
    assert losses['loss'].isfinite()

    rate_of = {p: group['lr'] for group in wrapper.optimizer.param_groups for p in group['params']}
    rates = [{rate_of[p] for p in part.parameters()} for part in (model.backbone, model.head)]
    assert 'robust' in name or rates == [{rate or 0.001}, {rate or 0.01}]


def get_tiny_options(name):
    """Options for one epoch of a tiny network, which downloads nothing."""
    options = ['log_level=ERROR', 'train_cfg.max_epochs=1', 'train_cfg.val_interval=1']
    options += [f'{stage}_dataloader.num_workers=0' for stage in ('train', 'val', 'test')]
    if 'cifar' in name:
        options += ['model.backbone.widths=(16,32)', 'model.backbone.depths=(1,1)']
        options += ['train_dataloader.batch_size=5']  # these configs drop a short last batch
        return [*options, 'model.head.in_channels=32']
    options += ['model.backbone.model_name=test_resnet', 'model.backbone.pretrained=False']
    return [*options, f'model.head.in_channels={"(192,96)" if "sps" in name else 96}']


@pytest.mark.parametrize(
    ('name', 'changes', 'recorded'),
    [
        ('acad_r18_cifar10', [], {}),
        ('acad_r152_imagenet', [], {}),
        ('acad_r18_cars', [], {}),
        ('plain_r18_aircraft', [], {'data/banner_rows_removed': 20}),
        (
            'plain_r18_aircraft',
            [f'{stage}_dataloader.dataset.pipeline.1.rows=0' for stage in ('train', 'val')],
            {'data/banner_rows_removed': 0},
        ),
        ('sps_star_r50_food101', [], {}),
        ('sps_r50_nabirds', [], {}),
        ('sps_r50_mit67', [], {}),
        ('sps_r50_gtos', [], {'data/fold': 1}),
    ],
)
def test_each_dataset_trains_from_data_root(name, changes, recorded, tmp_path, monkeypatch):
    accept_any_cifar(monkeypatch)
    root = write_files(
        tmp_path / 'data', LAYOUTS[read_cached_config(name).train_dataloader.dataset.type]
    )
    paths = ['--data-root', str(root), '--work-dir', str(tmp_path)]
    assert main(['train', name, *paths, '--cfg-options', *get_tiny_options(name), *changes]) == 0
    (log,) = tmp_path.glob('*/vis_data/scalars.json')
    results = json.loads(log.read_text().splitlines()[-1])
    assert 'accuracy/top1' in results
    assert {key: value for key, value in results.items() if key.startswith('data/')} == recorded
