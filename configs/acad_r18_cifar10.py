_base_ = 'plain_r18_cifar10.py'

model = dict(head=dict(type='ACADClsHead'))
custom_hooks = [dict(type='ACADHook')]
