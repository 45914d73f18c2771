_base_ = 'plain_r50_cub.py'

model = dict(
    backbone=dict(out_indices=(-2, -1)),
    neck=None,
    head=dict(type='SPSMidLevelHead', in_channels=(1024, 2048)),
)
val_evaluator = [*_base_.val_evaluator, dict(type='BranchAccuracy')]
test_evaluator = [*_base_.test_evaluator, dict(type='BranchAccuracy')]
