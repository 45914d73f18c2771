# The reduced form of a setting on photographs: ResNet-18 at 96 px, for five epochs.
_load = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(110, 110))]

small_photos = dict(
    config='r18_cub_cpu',
    seeds=3,
    last_epochs=1,
    validate=False,
    options={
        'train_cfg.max_epochs': 5,
        'train_dataloader.num_workers': 0,
        'test_dataloader.num_workers': 0,
        'train_dataloader.dataset.pipeline': [
            *_load,
            dict(type='RandomCrop', crop_size=96),
            dict(type='RandomFlip', prob=0.5, direction='horizontal'),
            dict(type='PackInputs'),
        ],
        'test_dataloader.dataset.pipeline': [
            *_load,
            dict(type='CenterCrop', crop_size=96),
            dict(type='PackInputs'),
        ],
    },
)
