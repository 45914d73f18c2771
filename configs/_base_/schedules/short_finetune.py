# The papers' rates on a cosine, which stretches with `max_epochs`.
_base_ = 'sps_finetune.py'

param_scheduler = dict(_delete_=True, type='CosineAnnealingLR', convert_to_iter_based=True)
train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=10, val_interval=10)
