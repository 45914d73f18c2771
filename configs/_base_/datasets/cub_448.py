_base_ = 'photos_448.py'

train_dataloader = dict(dataset=dict(type='CUBBirds', data_root='data/CUB_200_2011'))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base
