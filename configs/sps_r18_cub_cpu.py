_base_ = 'plain_r18_cub_cpu.py'

model = dict(
    backbone=dict(out_indices=(-2, -1)),
    neck=None,
    head=dict(type='SPSMidLevelHead', in_channels=(256, 512)),
)
val_evaluator = [*_base_.val_evaluator, dict(type='BranchAccuracy')]
test_evaluator = [*_base_.test_evaluator, dict(type='BranchAccuracy')]
