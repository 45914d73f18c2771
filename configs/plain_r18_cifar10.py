_base_ = [
    '_base_/models/compact_resnet18.py',
    '_base_/datasets/cifar10.py',
    '_base_/schedules/acad_scratch.py',
    '_base_/runtime.py',
]

default_num_classes = 10  # for tools without data; FGRegRunner counts the data's classes
model = dict(head=dict(num_classes=default_num_classes))
