_base_ = 'sps_r50_mit67.py'

model = dict(backbone=dict(model_name='resnet101.tv_in1k'))
