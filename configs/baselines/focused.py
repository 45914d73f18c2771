# Liu et al., 2022, with the settings of arXiv 2103.15425v1. Our choices: the position, a per-sample
# threshold in (0.3, 0.6), where the paper also gives (0.6, 0.9), and the extra weight decay as a
# loss term.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='FocusedDropout', after='backbone.stages.2')],
)
