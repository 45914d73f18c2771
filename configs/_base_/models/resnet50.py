model = dict(
    type='ImageClassifier',
    backbone=dict(type='TimmFeatures', model_name='resnet50.tv_in1k', pretrained=True),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(type='LinearClsHead', in_channels=2048),
)
