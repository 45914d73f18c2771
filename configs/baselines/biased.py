# Poernomo and Kang, 2018, from its abstract and the account in Wen et al., 2019: equal halves of
# the pooled features. Our choices: the rates, rescaling, and halves per sample.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier', regularisers=[dict(type='BiasedDropout', before='head.fc')]
)
