# Wen et al., 2019. cluster_f.py gives the source of the settings, and our choices.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='ClusterDropout', before='head.fc', descriptors=['f', 'W'])],
)
