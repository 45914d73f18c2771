_base_ = [
    '_base_/models/resnet152_scratch.py',
    '_base_/datasets/imagenet_224.py',
    '_base_/schedules/imagenet.py',
    '_base_/runtime.py',
]

default_num_classes = 1000  # for tools without data; FGRegRunner counts the data's classes
model = dict(head=dict(num_classes=default_num_classes))
