# Liu et al., 2023, with the schedule's form from facebookresearch/dropout, whose recipe is for
# stochastic depth. Our choices: the pooled features, the rate and `start_at`.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier', regularisers=[dict(type='LateDropout', before='head.fc')]
)
