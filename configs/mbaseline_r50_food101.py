# The SPS paper's M-baseline: the mid branch without noise.
_base_ = 'sps_r50_food101.py'

model = dict(head=dict(noise='none'))
