import pytest
import torch
import torch.nn.functional as F

from fgreg_plugin import ACADClsHead, SPSMidLevelHead
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_data_samples, make_tiny_config

SMOOTH = dict(type='LabelSmoothLoss', label_smooth_val=0.1, mode='original')


@pytest.mark.parametrize('mixed', [False, True])
def test_loss_with_smoothed_and_mixed_labels_matches_torch(mixed):
    feats, labels = (torch.rand(4, 6, 2, 2), torch.rand(4, 8, 1, 1)), torch.tensor([0, 1, 2, 1])
    samples, targets = make_data_samples(labels), torch.rand(4, 3).softmax(1) if mixed else labels
    if mixed:
        samples = [sample.set_gt_score(score) for sample, score in zip(samples, targets)]

    def compute_expected_loss(logits):
        return F.cross_entropy(logits, targets, label_smoothing=0.1)

    acad = ACADClsHead(3, 8, dropout=False, loss=SMOOTH)
    torch.testing.assert_close(
        acad.loss(feats, samples)['loss'], compute_expected_loss(acad(feats))
    )
    sps = SPSMidLevelHead(3, (6, 8), swap_ratio=0, loss=SMOOTH)
    logits = sps.classifier.compute_branch_logits(feats[0], feats[1].flatten(1))
    torch.testing.assert_close(
        sps.loss(feats, samples),
        {
            'loss_mid': 3 * compute_expected_loss(logits['mid']),
            'loss_high': compute_expected_loss(logits['high']),
        },
    )


@pytest.mark.parametrize('config', ['acad_digits', 'sps_digits'])
@pytest.mark.parametrize(
    'options',
    [
        {'model.train_cfg': dict(augments=dict(type='Mixup', alpha=0.2))},
        {
            'model.train_cfg': dict(augments=dict(type='CutMix', alpha=1.0)),
            'model.head.loss': SMOOTH,
        },
        {'model.head.loss': dict(type='FocalLoss')},
        {'model.head.loss': dict(type='SeesawLoss', num_classes=10), 'model.head.cal_acc': True},
    ],
    ids=['mixup', 'cutmix', 'focal', 'seesaw'],
)
def test_training_lowers_the_loss(config, options, tmp_path):
    runner = build_runner(
        make_tiny_config(config, tmp_path, **options, **{'train_cfg.max_epochs': 6})
    )
    runner.train()
    losses = runner.message_hub.get_scalar('train/loss').data[0]
    assert losses[-4:].mean() < losses[:4].mean()
