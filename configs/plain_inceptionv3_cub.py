_base_ = 'plain_r50_cub.py'

model = dict(backbone=dict(model_name='inception_v3.tv_in1k'))
data_preprocessor = dict(mean=[127.5] * 3, std=[127.5] * 3)  # these weights take [-1, 1]
