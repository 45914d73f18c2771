_base_ = [
    '_base_/models/compact_resnet18_grey.py',
    '_base_/datasets/digits.py',
    '_base_/schedules/acad_scratch.py',
    '_base_/runtime.py',
]

default_num_classes = 10  # for tools without data; FGRegRunner counts the data's classes
model = dict(
    backbone=dict(widths=(16, 32, 128), depths=(1, 1, 1)),
    head=dict(num_classes=default_num_classes, in_channels=128),
)
param_scheduler = dict(convert_to_iter_based=True)
train_cfg = dict(max_epochs=10, val_interval=10)
auto_scale_lr = dict(base_batch_size=32)
