_base_ = 'plain_digits.py'

model = dict(
    backbone=dict(out_indices=(-2, -1)),
    neck=None,
    head=dict(type='SPSMidLevelHead', in_channels=(32, 128)),
)
val_evaluator = [*_base_.val_evaluator, dict(type='BranchAccuracy')]
test_evaluator = [*_base_.test_evaluator, dict(type='BranchAccuracy')]
