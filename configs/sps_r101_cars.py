_base_ = 'sps_r50_cars.py'

model = dict(backbone=dict(model_name='resnet101.tv_in1k'))
