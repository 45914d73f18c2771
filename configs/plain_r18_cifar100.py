_base_ = [
    '_base_/models/compact_resnet18.py',
    '_base_/datasets/cifar100.py',
    '_base_/schedules/acad_scratch.py',
    '_base_/runtime.py',
]
