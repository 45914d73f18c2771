# ACAD section 4.1. It gives no batch size, momentum or decay for fine-tuning: the last two are
# the authors' released settings for small images.
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
param_scheduler = dict(type='StepLR', step_size=80, gamma=0.1)
train_cfg = dict(by_epoch=True, max_epochs=200, val_interval=10)
auto_scale_lr = dict(base_batch_size=16)
