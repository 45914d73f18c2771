_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='ClusterDropout', before='head.fc', descriptors=['W'])],
)
