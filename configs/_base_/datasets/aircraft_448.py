_base_ = 'photos_448.py'

train_dataloader = dict(
    dataset=dict(
        type='Aircraft',
        data_root='data/fgvc-aircraft-2013b',
        split='trainval',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='RemoveBanner', rows=20),
            *_base_.train_dataloader.dataset.pipeline[1:],
        ],
    )
)
val_dataloader = dict(
    dataset=dict(
        type='Aircraft',
        data_root='data/fgvc-aircraft-2013b',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='RemoveBanner', rows=20),
            *_base_.val_dataloader.dataset.pipeline[1:],
        ],
    )
)
test_dataloader = val_dataloader

val_evaluator = [*_base_.val_evaluator, dict(type='DataSetting', name='banner_rows_removed')]
test_evaluator = [*_base_.test_evaluator, dict(type='DataSetting', name='banner_rows_removed')]
