_base_ = 'photos_448.py'

train_dataloader = dict(dataset=dict(type='MIT67', data_root='data/mit67'))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base
