# Robust at L-inf 0.03 after about 25 minutes on one core. The settings were chosen on held-out
# training images, and the test split is used only by `fgreg test`.
_base_ = 'acad_small_fmnist.py'

model = dict(
    backbone=dict(_delete_=True, type='SmallConvNet', widths=(48, 96)),
    neck=None,
    head=dict(in_channels=512),
)
default_hooks = dict(adversarial=dict(type='AdversarialHook', eps=0.03, noise=0.5, held_out=2000))
custom_hooks = [dict(type='ACADHook'), dict(type='EMAHook', momentum=0.001, update_buffers=True)]

# The shifts are there against robust overfitting.
_augment = [dict(type='RandomCrop', crop_size=28, padding=1), dict(type='RandomFlip', prob=0.5)]
train_dataloader = dict(
    batch_size=128,
    num_workers=0,
    dataset=dict(pipeline=[*_augment, dict(type='PackInputs')]),
)
val_dataloader = val_cfg = val_evaluator = None
test_evaluator = [dict(type='Accuracy'), dict(type='Robustness', eps=0.03)]

optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.004, weight_decay=0.1))
param_scheduler = dict(
    _delete_=True,
    type='OneCycleLR',
    eta_max=0.004,
    pct_start=0.1,
    anneal_strategy='linear',
    by_epoch=False,
)
train_cfg = dict(max_epochs=40)
auto_scale_lr = dict(base_batch_size=128)
