# Poernomo and Kang, 2018, from its abstract and the account in Wen et al., 2019. Our choices: rate
# 0.5, rescaling, and the position after stage 3.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='CrossmapDropout', after='backbone.stages.2')],
)
