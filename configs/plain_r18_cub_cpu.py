_base_ = [
    '_base_/models/resnet18.py',
    '_base_/datasets/cub_224.py',
    '_base_/schedules/short_finetune.py',
    '_base_/runtime.py',
]
