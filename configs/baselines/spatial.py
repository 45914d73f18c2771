# Tompson et al., 2015. After the last stage, as in Ke et al., 2020; rate 0.5 is our choice.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='SpatialDropout', after='backbone.stages.4')],
)
