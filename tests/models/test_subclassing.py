"""A subclass of a head is the model that is trained, evaluated, attacked and exported."""

import pytest
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

from fgreg_plugin import ACADClsHead, PixelModel, SPSMidLevelHead, UsageError
from fgreg_plugin.models import extract_features

from ..helpers import make_data_samples

HEADS = [
    (ACADClsHead, dict(in_channels=12, dropout=False)),
    (SPSMidLevelHead, dict(in_channels=(8, 12), swap_ratio=0)),
    (SPSMidLevelHead, dict(in_channels=(8, 12), swap_ratio=0, acad=dict(dropout=False))),
]
LABELS = torch.tensor([0, 1, 2, 0])


def build_classifier(head):
    backbone = dict(type='CompactResNet', widths=(8, 12), depths=(1, 1), out_indices=(-2, -1))
    preprocessor = dict(mean=[100, 110, 120], std=[50, 60, 70], to_rgb=True)
    parts = dict(backbone=backbone, head=head, data_preprocessor=preprocessor)
    return MODELS.build(dict(type='ImageClassifier', **parts)).eval()


def compute_all_logits(classifier, images):
    """Return the log-probabilities of every path that predicts."""
    model = PixelModel(classifier)
    inputs = model.normalize(images)
    samples = classifier.predict(inputs)
    logits = [
        model(images),
        model.with_raw_logits()(images),
        torch.export.export(model, (images,)).module()(images),
        classifier.head.prediction_logits(classifier.extract_feat(inputs))[0],
        torch.stack([sample.pred_score.log() for sample in samples]),
    ]
    return torch.stack(logits).log_softmax(2)


@pytest.mark.parametrize(('base', 'options'), HEADS)
def test_overridden_forward_is_used_by_the_loss_and_every_prediction(base, options):
    class ReversedHead(base):
        def forward(self, feats):
            return super().forward(feats).flip(1)

    original, images = build_classifier(base(3, **options)), torch.rand(4, 3, 8, 8)
    variant = build_classifier(ReversedHead(3, **options))
    variant.load_state_dict(original.state_dict())
    expected = PixelModel(original)(images).flip(1).log_softmax(1)
    torch.testing.assert_close(compute_all_logits(variant, images), expected.expand(5, -1, -1))
    torch.testing.assert_close(
        variant.train().loss(images, make_data_samples(LABELS)),
        original.train().loss(images, make_data_samples(2 - LABELS)),
    )


@pytest.mark.parametrize(('base', 'options'), HEADS)
def test_overridden_pre_logits_is_used_by_the_loss_and_every_prediction(base, options):
    class BlindHead(base):
        def pre_logits(self, feats):
            return 0 * super().pre_logits(feats)

    classifier, images = build_classifier(BlindHead(3, **options)), torch.rand(4, 3, 8, 8)
    logits = compute_all_logits(classifier, images)
    torch.testing.assert_close(logits, logits[0, 0].expand_as(logits))
    classifier.head.classifier.set_progress(1.0)
    sum(classifier.train().loss(images, make_data_samples(LABELS)).values()).backward()
    assert not any(weight.grad.any() for weight in classifier.backbone.parameters())


def test_extract_features_normalizes_and_pools():
    classifier, images = build_classifier(ACADClsHead(3, 12)), torch.rand(5, 3, 8, 8)
    mean, std = torch.tensor([[100, 110, 120], [50, 60, 70]])[..., None, None]
    expected = F.adaptive_avg_pool2d(classifier.backbone((images * 255 - mean) / std)[-1], 1)
    model = PixelModel(classifier.train())
    torch.testing.assert_close(extract_features(model, images, 2), expected.flatten(1))
    assert classifier.training
    with pytest.raises(UsageError, match='`images` must be floats'):
        extract_features(model, images.byte())
