_base_ = 'cifar10.py'

data_preprocessor = dict(mean=[129.3, 124.1, 112.4], std=[68.2, 65.4, 70.4])

train_dataloader = dict(dataset=dict(type='CIFAR100BGR', data_root='data/cifar100'))
val_dataloader = test_dataloader = train_dataloader  # each keeps its split from the base
