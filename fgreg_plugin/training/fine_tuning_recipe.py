"""The part of the recipe that trains the backbone too, within a budget for the device."""

import math
import os
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.device import get_device

from .backbone_probe import BackboneInfo
from .loader_config import BATCH_SIZE, make_loader, make_resize


class Budget(NamedTuple):
    size: int
    flops: float  # of all training
    adversarial_backbone: str


CPU_BUDGET = Budget(224, 3.5e13, 'resnet18.tv_in1k')
GPU_BUDGET = Budget(448, 2e16, 'resnet50.tv_in1k')
MIN_EPOCHS, MAX_EPOCHS = 2, 30
# Pretrained features are not robust, so they must move further than in plain fine-tuning.
ADVERSARIAL_EPOCH_FACTOR, ADVERSARIAL_RATE_FACTOR = 2, 3
# On a CPU, a backbone that costs more for an image trains only its last layers: half the work.
MAX_UNFROZEN_FLOPS, FROZEN_FRACTION = 4e9, 0.75
# The papers' SGD suits torchvision's weights, which were trained with it, and not newer ones.
SGD = dict(type='SGD', lr=0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)
ADAMW: dict[str, Any] = dict(type='AdamW', lr=0.001, weight_decay=0.05)
HEAD_RATE_TIMES_WIDTH = 2.5  # a step of Adam moves a logit in proportion to the width
VIT_RATE, OTHER_RATE = 2e-5, 1e-4  # of the last pretrained layer
WARM_UP_FRACTION = 0.1


def add_fine_tuning(
    cfg: Config,
    network: BackboneInfo,
    dataset: dict,
    loader: dict,
    image_count: int,
    epochs: int | None,
    adversarial: bool,
) -> None:
    """Set the data, optimizer and loop that train the backbone too, within the device's budget."""
    on_cpu = get_device() == 'cpu'
    frozen = _get_frozen_fraction(network) if on_cpu and not adversarial else 0
    if frozen:
        cfg.model.backbone.frozen_share = frozen
    if adversarial:  # the caller adds the radius
        cfg.default_hooks.adversarial = dict(type='AdversarialHook', warmup=WARM_UP_FRACTION)
    if epochs is None:
        # The backward pass costs twice the forward one, in the layers that train.
        epoch_flops = image_count * network.flops * (3 - 2 * frozen)
        affordable_epochs = (CPU_BUDGET if on_cpu else GPU_BUDGET).flops / epoch_flops
        affordable_epochs *= ADVERSARIAL_EPOCH_FACTOR if adversarial else 1
        epochs = min(max(round(affordable_epochs), MIN_EPOCHS), MAX_EPOCHS)
    batch_size = min(BATCH_SIZE, math.ceil(image_count / int(os.environ.get('WORLD_SIZE', 1))))
    # No mirroring: left and right may be the classes.
    resize = loader, make_resize(network.size)
    random_crop, center_crop = (
        dict(type=name, crop_size=network.size) for name in ('RandomCrop', 'CenterCrop')
    )
    cfg.update(
        train_dataloader=make_loader(dataset, 'train', batch_size, *resize, random_crop),
        val_dataloader=make_loader(dataset, 'val', batch_size, *resize, center_crop),
        test_dataloader=make_loader(dataset, 'test', batch_size, *resize, center_crop),
        **_make_optimizer_config(network, ADVERSARIAL_RATE_FACTOR if adversarial else 1),
        auto_scale_lr=dict(base_batch_size=BATCH_SIZE),
        train_cfg=dict(
            by_epoch=True, max_epochs=epochs, val_interval=max(math.ceil(epochs / 5), 2)
        ),
    )


def _get_frozen_fraction(network: BackboneInfo) -> float:
    is_costly = network.is_encoder and network.flops > MAX_UNFROZEN_FLOPS
    return FROZEN_FRACTION if is_costly and network.config['pretrained'] else 0


def _make_optimizer_config(network: BackboneInfo, pretrained_factor: int) -> dict:
    cosine = dict(type='CosineAnnealingLR', convert_to_iter_based=True)
    if not network.is_encoder:
        multiplier = pretrained_factor / 10 if network.config['pretrained'] else 1.0
        rates = dict(backbone=dict(lr_mult=multiplier))
        optimizer = SGD if network.has_torchvision_weights else ADAMW
        wrapper = dict(optimizer=optimizer, paramwise_cfg=dict(custom_keys=rates))
        return dict(optim_wrapper=wrapper, param_scheduler=cosine)
    rate = pretrained_factor * (VIT_RATE if network.is_vit else OTHER_RATE)
    multipliers = dict(
        head_mult=round(HEAD_RATE_TIMES_WIDTH / network.widths[-1] / ADAMW['lr'], 1),
        pretrained_mult=round(rate / ADAMW['lr'], 3),
        first_layer_mult=0.1,
    )
    warm_up = dict(type='WarmUpLR', share=WARM_UP_FRACTION, by_epoch=False)
    return dict(
        optim_wrapper=dict(optimizer=ADAMW, constructor='LayerRates', paramwise_cfg=multipliers),
        param_scheduler=[warm_up, cosine],
    )
