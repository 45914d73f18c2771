_base_ = 'photos_448.py'

train_dataloader = dict(dataset=dict(type='Cars', data_root='data/stanford_cars'))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base
