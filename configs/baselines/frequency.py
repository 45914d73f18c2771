# Islam and Glocker, 2022, as in mobarakol/Frequency_Dropout, where the filters also apply at
# inference. Our choice: the stem and stages 1 to 4.
_base_ = '../plain_r18_fmnist.py'

model = dict(
    type='RegularisedClassifier',
    regularisers=[
        dict(type='FrequencyDropout', after=['backbone.stem.0', 'backbone.stages.[0-3].*.conv[12]'])
    ],
)
