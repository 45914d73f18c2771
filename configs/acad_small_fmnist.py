_base_ = 'plain_small_fmnist.py'

model = dict(head=dict(type='ACADClsHead'))
custom_hooks = [dict(type='ACADHook')]
