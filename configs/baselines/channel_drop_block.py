# Ding et al., 2021, with the settings of PRIS-CV/DropChannelBlock_Pytorch_master. Our choice: the
# metric 'max_activation'.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='ChannelDropBlock', after='backbone.stages.[01]')],
)
