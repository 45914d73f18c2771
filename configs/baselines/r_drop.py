# R-Drop (Liang et al., 2021). The weight 0.3 is that of the image code in dropreg/R-Drop. Our
# choices: rate 0.5 on the pooled features, and the mean over the batch where that code sums.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[dict(type='RDrop', before='head.fc', reduction='mean')],
)
