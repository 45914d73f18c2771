# Do the heads add robustness, with and without adversarial training? Neither paper asks.
seeds = 3
last_epochs = 1

_sps = {'model.head.type': 'SPSMidLevelHead', 'model.head.in_channels': (64, 256)}
methods = dict(
    plain=dict(label='Plain'),
    acad=dict(label='ACAD', config='acad'),
    sps=dict(label='SPS', options=_sps),
    both=dict(label='ACAD + SPS', config='acad', options={**_sps, 'model.head.acad': dict()}),
)

_full = {
    'model.backbone': dict(_delete_=True, type='SmallConvNet', widths=(16, 64), features=256),
    'model.neck': None,
    'train_cfg.max_epochs': 20,
    'train_dataloader.num_workers': 0,
    'test_dataloader.num_workers': 0,
}
_short = {**_full, 'train_cfg.max_epochs': 2, 'train_dataloader.dataset.indices': 30000}
# No probe, so that both columns train on the same images. The last epoch counts.
_n_fgsm = {'default_hooks.adversarial': dict(type='AdversarialHook', eps=0.03, held_out=0)}
_all = dict(config='small_fmnist', validate=False, robustness=dict(eps=0.03, protocol='reliable'))
_sample = dict(_all, robustness=dict(_all['robustness'], max_images=300))

settings = dict(
    fmnist=dict(_all, label='Ordinary training', options=_full),
    fmnist_nfgsm=dict(_all, label='N-FGSM', options={**_full, **_n_fgsm}),
    small_fmnist=dict(_sample, label='Ordinary training', options=_short),
    small_fmnist_nfgsm=dict(_sample, label='N-FGSM', options={**_short, **_n_fgsm}),
)

tables = dict(
    table1=dict(
        title='The heads and adversarial training, on Fashion-MNIST at L-inf 0.03',
        figures=['accuracy', 'reliable', 'masking'],
        settings=['fmnist', 'fmnist_nfgsm'],
        reduced=['small_fmnist', 'small_fmnist_nfgsm'],
        rows=dict(plain=(), acad=(), sps=(), both=()),
    )
)
