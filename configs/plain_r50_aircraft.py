_base_ = [
    '_base_/models/resnet50.py',
    '_base_/datasets/aircraft_448.py',
    '_base_/schedules/sps_finetune.py',
    '_base_/runtime.py',
]

default_num_classes = 100  # for tools without data; FGRegRunner counts the data's classes
model = dict(head=dict(num_classes=default_num_classes))
