_base_ = 'compact_resnet18_grey.py'

model = dict(backbone=dict(in_channels=3))
