import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fgreg_plugin.explain import Explainer, Regions
from fgreg_plugin.nn import SPSClassifier


@st.composite
def draw_regions(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shape = (2, draw(st.integers(1, 12)), draw(st.integers(1, 4)), draw(st.integers(2, 4)))
    features = torch.rand(shape, generator=generator, dtype=torch.float64)
    return Regions(features, torch.randn(shape[:2], generator=generator, dtype=torch.float64) + 0.5)


def compute_equation_4(maps, weights):
    logit = sum(weight * feature_map.max() for weight, feature_map in zip(weights, maps))
    return [
        float(
            sum(
                feature_map.max() * w / logit
                for w, feature_map in zip(weights, maps)
                if feature_map.argmax() == i
            )
        )
        for i in range(maps[0].numel())
    ]


@given(draw_regions())
def test_contributions_match_equation_4_and_sum_to_one(regions):
    for maps, weights, actual in zip(regions.features, regions.weights, regions.contributions):
        assert torch.allclose(
            actual.flatten(), actual.new_tensor(compute_equation_4(maps, weights))
        )
        assert abs(actual.sum() - 1) < 1e-9


@given(draw_regions(), st.floats(0.01, 0.99))
def test_count_required_stops_at_first_crossing(regions, fraction):
    counts = regions.count_required(torch.tensor([fraction], dtype=torch.float64))[:, 0]
    for maps, weights, count in zip(regions.features, regions.weights, counts):
        if weights @ maps.amax((1, 2)) <= 0:
            assert count.isnan()
            continue
        ordered = sorted(compute_equation_4(maps, weights), reverse=True)
        assert count == next(n for n in range(1, 99) if sum(ordered[:n]) >= fraction)


@given(draw_regions())
def test_part_map_is_mean_cam_of_filters_peaking_there(regions):
    parts, maps, weights = regions.parts(3), regions.features[1], regions.weights[1]
    assert torch.equal(parts.evidence[1], regions.evidence[1].flatten().sort().values.flip(0)[:3])
    for region, actual in zip(parts.indices[1], parts.maps[1]):
        cams = [
            w * feature_map
            for w, feature_map in zip(weights, maps)
            if feature_map.argmax() == region
        ]
        assert torch.allclose(actual, torch.stack(cams or [0 * actual]).mean(0))


def test_filters_are_ranked_by_evidence_not_weight():
    features = torch.tensor([[[[0.0, 1]], [[9, 0]], [[0, 0]]]])
    filters = Regions(features, torch.tensor([[2.0, 1, 50]])).filters(2)
    assert filters.indices.tolist() == [[1, 0]]
    assert torch.equal(filters.maps, features[:, [1, 0]])


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.mid, self.high = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 7, 3)
        self.head = SPSClassifier((6, 7), 4, num_mid_branches=2, predict_from='mid')

    def forward(self, images):
        mid = self.mid(images)
        return self.head(mid, self.high(mid).mean((2, 3)))


def test_evidence_plus_bias_equals_model_logit():
    model, images = TwoBranches().eval(), torch.rand(4, 3, 9, 12)
    explainer = Explainer(model, images)
    bias = sum(branch.fc.bias for branch in model.head.mid) / 2
    regions = explainer(images, [0, 1, 2, 3]).regions
    assert torch.allclose(regions.logits + bias, model(images).diagonal(), atol=1e-5)
    assert explainer.layer == 'mid'  # the last stage does not affect this model's score


def test_positive_only_excludes_negative_regions_from_count():
    regions = Regions(torch.eye(4).reshape(1, 4, 2, 2), torch.tensor([[5.0, 3, 1, -4]]))
    fraction = torch.tensor([0.99])
    assert (
        regions.count_required(fraction),
        regions.count_required(fraction, positive_only=True),
    ) == (1, 3)
