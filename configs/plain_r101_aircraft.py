_base_ = 'plain_r50_aircraft.py'

model = dict(backbone=dict(model_name='resnet101.tv_in1k'))
