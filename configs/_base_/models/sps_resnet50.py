_base_ = 'resnet50.py'

model = dict(
    backbone=dict(out_indices=(-2, -1)),
    neck=None,
    head=dict(type='SPSMidLevelHead', in_channels=(1024, 2048)),
)
