# The ACAD paper gives no recipe for ImageNet, so this is MMPretrain's standard one.
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=1e-4))
param_scheduler = dict(type='MultiStepLR', milestones=[30, 60, 90], gamma=0.1)
train_cfg = dict(by_epoch=True, max_epochs=100, val_interval=1)
# The rate is for eight processes of 32 images, and would be too high for fewer.
auto_scale_lr = dict(base_batch_size=256, enable=True)
