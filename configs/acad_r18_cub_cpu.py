_base_ = 'plain_r18_cub_cpu.py'

model = dict(head=dict(type='ACADClsHead'))
custom_hooks = [dict(type='ACADHook')]
# Attention and dropout pass on a quarter of each feature or less, so ACAD learns more slowly.
train_cfg = dict(max_epochs=30)
