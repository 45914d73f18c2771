# Adversarial fine-tuning at a size that a CPU can attack.
_base_ = 'plain_r18_cub_cpu.py'

_load = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(146, 146))]
_augment = [dict(type='RandomCrop', crop_size=128), dict(type='RandomFlip', prob=0.5)]
_centre = [dict(type='CenterCrop', crop_size=128)]
train_dataloader = dict(dataset=dict(pipeline=[*_load, *_augment, dict(type='PackInputs')]))
val_dataloader = dict(dataset=dict(pipeline=[*_load, *_centre, dict(type='PackInputs')]))
test_dataloader = val_dataloader

default_hooks = dict(adversarial=dict(type='AdversarialHook', eps='2/255', warmup=0.1))
# ImageNet's features are not robust, so the backbone must move further than in plain fine-tuning.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3))))
train_cfg = dict(max_epochs=20, val_interval=20)
test_evaluator = [dict(type='Accuracy'), dict(type='Robustness', eps='2/255')]
