_base_ = 'plain_digits.py'

model = dict(head=dict(type='ACADClsHead'))
custom_hooks = [dict(type='ACADHook')]
