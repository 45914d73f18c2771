# The SPS paper's M-baseline: the mid branch without noise.
_base_ = 'sps_densenet121_cars.py'

model = dict(head=dict(noise='none'))
