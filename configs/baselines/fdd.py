# Ke et al., 2020, with the paper's settings. Our choice: no rescaling.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier', regularisers=[dict(type='FDD', after='backbone.stages.4')]
)
