_base_ = 'plain_r50_cars.py'

model = dict(backbone=dict(model_name='densenet121.tv_in1k'), head=dict(in_channels=1024))
