_base_ = [
    '_base_/models/sps_resnet50.py',
    '_base_/datasets/food101_448.py',
    '_base_/schedules/sps_finetune.py',
    '_base_/runtime.py',
]

val_evaluator = [*_base_.val_evaluator, dict(type='BranchAccuracy')]
test_evaluator = [*_base_.test_evaluator, dict(type='BranchAccuracy')]
