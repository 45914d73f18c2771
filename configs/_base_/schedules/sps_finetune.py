# SPS section 4.1, with the authors' released momentum and decay.
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.01, momentum=0.9, nesterov=True, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
param_scheduler = dict(type='StepLR', step_size=40, gamma=0.1)
# The paper reports the mean of the last five epochs, so each of those is validated.
train_cfg = dict(by_epoch=True, max_epochs=160, val_interval=10, dynamic_intervals=[(156, 1)])
auto_scale_lr = dict(base_batch_size=16)
