# An SPS model on 48 digits. It inherits from no shipped config, so its hash cannot drift.
custom_imports = dict(imports=['fgreg_plugin'])
default_scope = 'mmpretrain'
runner_type = 'FGRegRunner'
log_level = 'ERROR'
fast = dict(bf16=False)
randomness = dict(seed=0)
visualizer = dict(type='UniversalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=3),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=1),
    diagnostics=dict(type='DiagnosticsHook', interval=3),
)
model = dict(
    type='ImageClassifier',
    backbone=dict(
        type='CompactResNet', in_channels=1, widths=(4, 4), depths=(1, 1), out_indices=(0, 1)
    ),
    head=dict(type='SPSMidLevelHead', in_channels=(4, 4)),
)
data_preprocessor = dict(mean=[0.0], std=[255.0])
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9))
train_cfg = dict(by_epoch=True, max_epochs=2)
train_dataloader = dict(
    batch_size=16,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='Digits',
        split='train',
        indices=48,
        serialize_data=False,
        pipeline=[dict(type='PackInputs')],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=20,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(train_dataloader['dataset'], split='test', indices=20),
)
val_cfg = test_cfg = dict()
val_evaluator = [dict(type='Accuracy'), dict(type='CrossEntropyMetric')]
test_evaluator = [*val_evaluator, dict(type='Robustness', eps=0.1, max_images=2)]
