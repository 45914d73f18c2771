_base_ = 'fashion_mnist.py'

# In RGB order. The std is that of ACAD's script, (0.2023, 0.1994, 0.2010) on the [0, 1] scale, and
# not the training set's: it sets the size of the paper's z-score radii.
data_preprocessor = dict(mean=[125.3, 123.0, 113.9], std=[51.59, 50.85, 51.26], to_rgb=True)

train_dataloader = dict(
    drop_last=True,
    dataset=dict(
        type='CIFAR10BGR',
        data_root='data/cifar10',
        pipeline=[
            dict(type='RandomCrop', crop_size=32, padding=4),
            dict(type='RandomFlip', prob=0.5, direction='horizontal'),
            dict(type='PackInputs'),
        ],
    ),
)
val_dataloader = dict(
    dataset=dict(
        type='CIFAR10BGR',
        data_root='data/cifar10',
        pipeline=[
            # CIFAR has this size already, but the files that are predicted on may not.
            dict(type='Resize', scale=(32, 32), interpolation='area'),
            dict(type='PackInputs'),
        ],
    )
)
test_dataloader = val_dataloader

test_evaluator = [
    *_base_.val_evaluator,
    dict(type='Robustness', eps='8/255', attacks=['fgsm', 'pgd'], max_images=1000),
]
