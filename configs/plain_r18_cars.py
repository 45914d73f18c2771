_base_ = [
    '_base_/models/resnet18.py',
    '_base_/datasets/cars_448.py',
    '_base_/schedules/acad_finetune.py',
    '_base_/runtime.py',
]

default_num_classes = 196  # for tools without data; FGRegRunner counts the data's classes
model = dict(head=dict(num_classes=default_num_classes))
