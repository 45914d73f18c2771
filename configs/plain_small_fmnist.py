_base_ = 'plain_r18_fmnist.py'

model = dict(
    backbone=dict(widths=(16, 32, 64, 256), depths=(1, 1, 1, 1)),
    head=dict(in_channels=256),
)
param_scheduler = dict(convert_to_iter_based=True)
train_cfg = dict(max_epochs=5)
