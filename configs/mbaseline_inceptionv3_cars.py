# The SPS paper's M-baseline: the mid branch without noise.
_base_ = 'sps_inceptionv3_cars.py'

model = dict(head=dict(noise='none'))
