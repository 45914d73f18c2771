# SPS* of the paper's Table 3, with the released range of swapped shares.
_base_ = 'sps_r50_cars.py'

model = dict(head=dict(num_mid_branches=2, swap_ratio=(0.35, 0.55)))
