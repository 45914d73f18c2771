_base_ = 'sps_r50_cars.py'

model = dict(backbone=dict(model_name='inception_v3.tv_in1k'), head=dict(in_channels=(768, 2048)))
data_preprocessor = dict(mean=[127.5] * 3, std=[127.5] * 3)  # these weights take [-1, 1]
