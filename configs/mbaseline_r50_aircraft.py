# The SPS paper's M-baseline: the mid branch without noise.
_base_ = 'sps_r50_aircraft.py'

model = dict(head=dict(noise='none'))
