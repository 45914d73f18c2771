_base_ = 'photos_448.py'

train_dataloader = dict(dataset=dict(type='Food', data_root='data/food-101'))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base
