_base_ = 'photos_224.py'

train_dataloader = dict(dataset=dict(type='GTOS', data_root='data/gtos', fold=1))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base

val_evaluator = [*_base_.val_evaluator, dict(type='DataSetting', name='fold')]
test_evaluator = [*_base_.test_evaluator, dict(type='DataSetting', name='fold')]
