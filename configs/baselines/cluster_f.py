# Wen et al., 2019: the descriptors, 10 clusters in every batch, and rates from 0.8 to 0.2. Our
# choices: no rescaling, the previous batch's gradients, 10 Lloyd steps from evenly ranked centers,
# and that f + W masks f.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='ClusterDropout', before='head.fc', descriptors=['f'])],
)
