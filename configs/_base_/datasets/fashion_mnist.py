data_preprocessor = dict(mean=[0.0], std=[255.0])  # pixels in [0, 1]

train_dataloader = dict(
    batch_size=64,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='FashionMNIST',
        data_root='data/fashion_mnist',
        split='train',
        pipeline=[dict(type='PackInputs')],
    ),
)
val_dataloader = dict(
    batch_size=250,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='FashionMNIST',
        data_root='data/fashion_mnist',
        split='test',
        test_mode=True,
        pipeline=[dict(type='PackInputs')],
    ),
)
test_dataloader = val_dataloader

val_evaluator = [dict(type='Accuracy'), dict(type='CrossEntropyMetric')]
test_evaluator = [
    *val_evaluator,
    dict(type='Robustness', eps=0.03, attacks=['fgsm', 'pgd'], max_images=1000),
]
