_base_ = 'plain_r18_cub.py'

model = dict(head=dict(type='ACADClsHead'))
custom_hooks = [dict(type='ACADHook')]
