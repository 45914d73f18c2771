# Hinton et al., 2012. On the pooled features at rate 0.5, the best setting in Wen et al., 2019.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier', regularisers=[dict(type='Dropout', before='head.fc', rate=0.5)]
)
