"""The config that `train_model(data=...)` starts from. docs/own_data.md has the reasons."""

import math
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from .backbone_probe import BackboneInfo, probe_backbone
from .config_files import RUNTIME_CONFIG
from .fine_tuning_recipe import CPU_BUDGET, GPU_BUDGET, add_fine_tuning
from .loader_config import BATCH_SIZE, make_loader, make_resize

DEFAULT_METHOD = 'sps'
DEFAULT_BACKBONE = 'vit_small_patch14_dinov2.lvd142m'
ACAD = dict(gain=4)
# The mid branch on a frozen backbone.
MID_ADAMW = dict(type='AdamW', lr=0.0025, weight_decay=0.05, fused=True)
MID_EPOCHS, MID_BATCH_SIZE, MIN_MID_STEPS = 40, 32, 200


def make_config(
    dataset: dict[str, Any],
    classes: list[str],
    train_paths: list[str],
    *,
    method: str,
    backbone: str | None,
    size: int | None,
    epochs: int | None,
    fine_tune: bool = False,
    adversarial: bool = False,
    has_weights: bool = False,
    loader: dict | None = None,
    initial_config: Mapping | None = None,
) -> Config:
    """Return the config for `dataset`, the arguments of `LabelledImages` that all splits share.

    The head is fitted on a frozen backbone, unless `fine_tune` is set or the backbone must learn.
    With `adversarial`, every layer trains, faster and for longer, and the default is a ResNet.
    With `has_weights`, the backbone counts as pretrained even if timm has no weights for it.
    `loader` is the pipelines' first transform. The model is to load the weights of a run with
    `initial_config`, if given, and so keeps its features.
    """
    budget = CPU_BUDGET if get_device() == 'cpu' else GPU_BUDGET
    backbone = backbone or (budget.adversarial_backbone if adversarial else DEFAULT_BACKBONE)
    fine_tune = fine_tune or adversarial or 'acad' in method or initial_config is not None
    initial_backbone = ((initial_config or {}).get('model') or {}).get('backbone') or {}
    network = probe_backbone(
        backbone,
        train_paths,
        with_mid='sps' in method,
        size=size,
        max_size=budget.size,
        with_mid_token=initial_backbone.get('with_mid_token', not fine_tune),
    )
    network.config['pretrained'] |= has_weights
    fine_tune = fine_tune or not network.config['pretrained']
    metrics = [
        dict(type='Accuracy', topk=(1, 5) if len(classes) > 5 else (1,)),
        dict(type='CrossEntropyMetric'),
    ]
    cfg = Config.fromfile(RUNTIME_CONFIG)
    cfg.default_hooks.logger.interval = 20
    cfg.update(
        made_with=dict(method=method, backbone=backbone, size=network.size),
        model=dict(
            type='ImageClassifier',
            backbone=network.config,
            **_make_head_config(method, network, len(classes)),
        ),
        find_unused_parameters=True,  # timm leaves some in a transformer, such as its last norm
        custom_hooks=[dict(type='ACADHook')] if 'acad' in method else [],
        data_preprocessor=dict(
            mean=[round(255 * value, 4) for value in network.mean],
            std=[round(255 * value, 4) for value in network.std],
            to_rgb=True,
        ),
        val_evaluator=metrics,
        test_evaluator=metrics,
    )
    # Twice the input's side, so that decoding at a reduced scale loses no detail.
    loader = dict(loader or {'type': 'LoadImageFromFile'}, min_side=2 * network.size)
    if fine_tune:
        add_fine_tuning(cfg, network, dataset, loader, len(train_paths), epochs, adversarial)
    else:
        _add_frozen_fit(cfg, network, dataset, loader, len(train_paths), epochs)
    # With the names, so that other test data may lack some of the classes.
    cfg.test_dataloader.dataset.classes = classes
    return cfg


def _add_frozen_fit(
    cfg: Config,
    network: BackboneInfo,
    dataset: dict,
    loader: dict,
    image_count: int,
    epochs: int | None,
) -> None:
    """Set the data, optimizer and loop that fit the head on cached features."""
    transforms = loader, make_resize(network.size), dict(type='CenterCrop', crop_size=network.size)
    converged_epochs = max(
        MID_EPOCHS, round(MIN_MID_STEPS / math.ceil(image_count / MID_BATCH_SIZE))
    )
    is_sps = 'sps' in cfg.made_with.method  # a linear head needs no epoch: it has a closed form
    cfg.default_hooks.diagnostics = None
    cfg.default_hooks.logger.interval = 1000
    cfg.update(
        train_dataloader=make_loader(dataset, 'trainval', MID_BATCH_SIZE, *transforms),
        val_dataloader=make_loader(dataset, 'val', BATCH_SIZE, *transforms),
        test_dataloader=make_loader(dataset, 'test', BATCH_SIZE, *transforms),
        optim_wrapper=dict(optimizer=MID_ADAMW),
        param_scheduler=dict(type='CosineAnnealingLR', convert_to_iter_based=True),
        auto_scale_lr=dict(base_batch_size=MID_BATCH_SIZE),
        train_cfg=dict(
            type='FrozenBackboneLoop', max_epochs=epochs or (converged_epochs if is_sps else 1)
        ),
    )


def _make_head_config(method: str, network: BackboneInfo, num_classes: int) -> dict:
    if 'sps' in method:
        head = dict(type='SPSMidLevelHead', in_channels=network.widths, num_classes=num_classes)
        return dict(head=head | dict(acad=ACAD) if 'acad' in method else head)
    head = dict(type='ACADClsHead', **ACAD) if method == 'acad' else dict(type='LinearClsHead')
    return dict(
        neck=None if network.is_encoder else dict(type='GlobalAveragePooling'),
        head=dict(head, in_channels=network.widths[-1], num_classes=num_classes),
    )
