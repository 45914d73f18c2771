# The control that the ACAD paper lacks: ACAD's rate and logit scale, without its attention.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='Dropout', before='head.fc', rate=0.75, rescale=False)],
)
