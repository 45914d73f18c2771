# Keshari et al., 2019, with the settings of the unofficial lingjivoo/guided-dropout-pytorch. Our
# choices: the schedule's fractions of training, and no masks at inference.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='GuidedDropout', after='backbone.stages.*.*', before='head.fc')],
)
