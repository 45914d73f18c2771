# The SPS paper's M-baseline: the mid branch without noise.
_base_ = 'sps_r101_nabirds.py'

model = dict(head=dict(noise='none'))
