# The ACAD authors' five-stage ResNet-18, for one channel.
model = dict(
    type='ImageClassifier',
    backbone=dict(type='CompactResNet', in_channels=1),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(type='LinearClsHead', in_channels=512),
)
