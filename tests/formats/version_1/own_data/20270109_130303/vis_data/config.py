auto_scale_lr = dict(base_batch_size=16)
custom_hooks = [
    dict(type='ACADHook'),
]
custom_imports = dict(imports=[
    'fgreg_plugin',
])
data_preprocessor = dict(
    mean=[
        127.5,
        127.5,
        127.5,
    ], std=[
        127.5,
        127.5,
        127.5,
    ], to_rgb=True)
default_hooks = dict(
    checkpoint=dict(interval=1, max_keep_ckpts=1, type='CheckpointHook'),
    diagnostics=dict(type='DiagnosticsHook'),
    logger=dict(interval=20, type='LoggerHook'))
default_scope = 'mmpretrain'
env_cfg = dict(
    cudnn_benchmark=True,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
fast = dict(bf16=False)
find_unused_parameters = True
launcher = 'none'
load_from = None
log_level = 'INFO'
made_with = dict(backbone='test_resnet', method='acad+sps', size=32)
model = dict(
    backbone=dict(
        channels=(
            4,
            4,
            4,
            8,
        ),
        model_name='test_resnet',
        pretrained=False,
        type='TimmEncoder',
        with_mid=True),
    head=dict(
        acad=dict(gain=4),
        in_channels=(
            16,
            8,
        ),
        num_classes=2,
        type='SPSMidLevelHead'),
    type='ImageClassifier')
optim_wrapper = dict(
    constructor='LayerRates',
    optimizer=dict(lr=0.01, type='AdamW', weight_decay=0.05),
    paramwise_cfg=dict(
        first_layer_mult=0.1, head_mult=26.0, pretrained_mult=0.1))
param_scheduler = [
    dict(by_epoch=False, share=0.1, type='WarmUpLR'),
    dict(convert_to_iter_based=True, type='CosineAnnealingLR'),
]
randomness = dict(diff_rank_seed=True, seed=0)
resume = False
runner_type = 'FGRegRunner'
test_cfg = dict()
test_dataloader = dict(
    batch_size=16,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        classes=[
            'blue',
            'red',
        ],
        data_root='/tmp/fgreg/data',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(scale=(
                37,
                37,
            ), type='Resize'),
            dict(crop_size=32, type='CenterCrop'),
            dict(type='PackInputs'),
        ],
        split='test',
        split_file='/tmp/fgreg/run/split.json',
        type='LabelledImages'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = [
    dict(topk=(1, ), type='Accuracy'),
    dict(type='CrossEntropyMetric'),
]
train_cfg = dict(by_epoch=True, max_epochs=4, val_interval=2)
train_dataloader = dict(
    batch_size=16,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        data_root='/tmp/fgreg/data',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(scale=(
                37,
                37,
            ), type='Resize'),
            dict(crop_size=32, type='RandomCrop'),
            dict(direction='horizontal', prob=0.5, type='RandomFlip'),
            dict(type='PackInputs'),
        ],
        split='train',
        split_file='/tmp/fgreg/run/split.json',
        type='LabelledImages'),
    drop_last=True,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=True, type='DefaultSampler'))
val_cfg = dict()
val_dataloader = dict(
    batch_size=16,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        data_root='/tmp/fgreg/data',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(scale=(
                37,
                37,
            ), type='Resize'),
            dict(crop_size=32, type='CenterCrop'),
            dict(type='PackInputs'),
        ],
        split='val',
        split_file='/tmp/fgreg/run/split.json',
        type='LabelledImages'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = [
    dict(topk=(1, ), type='Accuracy'),
    dict(type='CrossEntropyMetric'),
]
visualizer = dict(
    type='UniversalVisualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/tmp/fgreg/run'
