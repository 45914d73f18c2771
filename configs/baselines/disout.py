# Tang et al., 2020, with the settings of huawei-noah/Disout. Our choices: the 3x3 convolutions of
# stage 3, and blocks no larger than the map.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='Disout', after='backbone.stages.2.*.conv[12]')],
)
