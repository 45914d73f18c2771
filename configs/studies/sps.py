# Tables 1 to 5 of Huang, Wang and Tao, ICCV 2021.
# A method in a setting is the shipped config CONFIG_SETTING, with the `options` of both and the
# regularizers of its `baseline`.
_base_ = '_small_photos.py'

seeds = 3
last_epochs = 5

# Rows with the same config and options share their runs, and read different branches.
_fused = dict(config='sps')
_mid = dict(config='sps', branch='mid')
_no_noise = {'model.head.noise': 'none'}
methods = dict(
    plain=dict(label='H-baseline'),
    mbaseline=dict(_mid, label='M-baseline', options=_no_noise),
    dropout=dict(_mid, label='M-baseline + Dropout', options={'model.head.noise': 'dropout'}),
    alpha_dropout=dict(
        _mid, label='M-baseline + AlphaDropout', options={'model.head.noise': 'alpha_dropout'}
    ),
    mixup=dict(
        _mid,
        label='M-baseline + Mixup',
        options={**_no_noise, 'model.train_cfg.augments': dict(type='Mixup', alpha=0.2)},
    ),
    cutmix=dict(
        _mid,
        label='M-baseline + CutMix',
        options={**_no_noise, 'model.train_cfg.augments': dict(type='CutMix', alpha=1.0)},
    ),
    sps_fixed=dict(_mid, label='SPS, rho = 0.4', options={'model.head.swap_ratio': 0.4}),
    sps=dict(_mid, label='SPS'),
    mbaseline_fused=dict(_fused, label='H-baseline + M-baseline', options=_no_noise),
    sps_fused=dict(_fused, label='H-baseline + SPS'),
    sps_star=dict(
        _fused,
        label='H-baseline + SPS*',
        options={'model.head.num_mid_branches': 2, 'model.head.swap_ratio': (0.35, 0.55)},
    ),
)

_networks = dict(
    r50='ResNet-50', r101='ResNet-101', densenet121='DenseNet-121', inceptionv3='InceptionV3'
)
_datasets = dict(
    cub=('CUB', 5794),
    cars=('Cars', 8041),
    aircraft=('Aircraft', 3333),
    food101=('Food-101', 25250),
    nabirds=('NABirds', 24633),
    mit67=('MIT-67', 1340),
    gtos=('GTOS', None),
)
settings = {
    f'{network}_{data}': dict(label=f'{name}, {network_name}', test_images=images)
    for data, (name, images) in _datasets.items()
    for network, network_name in _networks.items()
}
settings['small_cub'] = dict(_base_.small_photos, label='CUB')
for _data, _type in dict(nabirds='NABirds', mit67='MIT67', gtos='GTOS').items():
    _dataset = dict(type=_type, data_root=f'data/{_data}')
    _options = {'train_dataloader.dataset': _dataset, 'test_dataloader.dataset': dict(_dataset)}
    settings[f'small_{_data}'] = dict(
        _base_.small_photos,
        label=_datasets[_data][0],
        options={**_options, **_base_.small_photos.options},
    )

# A row holds the published figure in each setting.
tables = dict(
    table1=dict(
        title='SPS Table 1, the mid branch on four networks',
        figures=['accuracy'],
        settings=[f'{net}_{data}' for data in ('cub', 'cars', 'aircraft') for net in _networks],
        reduced=['small_cub'],
        rows=dict(
            plain=(
                85.15,
                86.28,
                85.85,
                84.71,
                93.09,
                93.16,
                91.77,
                92.53,
                91.05,
                91.74,
                90.49,
                90.28,
            ),
            mbaseline=(
                82.87,
                84.83,
                83.12,
                84.55,
                90.42,
                92.06,
                89.75,
                91.13,
                89.61,
                90.54,
                89.68,
                90.34,
            ),
            sps=(
                87.29,
                87.65,
                87.11,
                86.93,
                94.35,
                94.22,
                93.63,
                93.48,
                92.31,
                92.32,
                92.21,
                92.04,
            ),
        ),
    ),
    table2=dict(
        title='SPS Table 2, regularisers of the mid branch',
        figures=['accuracy'],
        settings=['r50_cub'],
        reduced=['small_cub'],
        rows=dict(
            mbaseline=(82.87,),
            dropout=(85.48,),
            alpha_dropout=(84.58,),
            mixup=(85.53,),
            cutmix=(85.71,),
            sps_fixed=(86.65,),
            sps=(87.29,),
        ),
    ),
    table3=dict(
        title='SPS Table 3, fusion',
        figures=['accuracy'],
        settings=['r50_cub', 'r50_cars', 'r50_aircraft', 'r50_food101'],
        reduced=['small_cub'],
        rows=dict(
            plain=(85.15, 93.09, 91.05, 87.32),
            mbaseline_fused=(87.32, 93.78, 91.48, 88.19),
            sps=(87.29, 94.35, 92.31, 87.65),
            sps_fused=(88.42, 94.65, 92.55, 89.33),
            sps_star=(88.70, 94.93, 92.73, 89.70),
        ),
    ),
    table4=dict(
        title='SPS Table 4, NABirds',
        figures=['accuracy'],
        settings=['r50_nabirds', 'r101_nabirds'],
        reduced=['small_nabirds'],
        rows=dict(
            plain=(84.43, 85.36),
            mbaseline=(82.85, 85.21),
            sps=(86.11, 86.92),
            mbaseline_fused=(86.10, 86.97),
            sps_fused=(87.11, 87.85),
        ),
    ),
    table5=dict(
        title='SPS Table 5, scenes and materials',
        figures=['accuracy'],
        settings=['r50_mit67', 'r101_mit67', 'r50_gtos'],
        reduced=['small_mit67', 'small_gtos'],
        note='The paper gives 85.6 for GTOS, without naming a split. Ours is the first of five.',
        rows=dict(sps_fused=(83.1, 84.6)),
    ),
)
