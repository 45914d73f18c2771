# Choe and Shim, 2019, with the settings of junsukchoe/ADL. Our choice: the positions, adapted from
# their ResNet-50.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='ADL', after=['backbone.stages.[23].0', 'backbone.stages.4'])],
)
