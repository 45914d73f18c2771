import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgreg_plugin import UsageError
from fgreg_plugin.attacks.ball import Ball, parse_eps


@given(levels=st.integers(0, 254))
def test_parse_eps_accepts_fractions_and_decimals(levels):
    eps = levels / 255
    assert parse_eps(f'{levels}/255') == parse_eps(f' {levels}.0 / 255 ') == parse_eps(eps) == eps
    assert parse_eps(Ball(eps).label) == pytest.approx(eps)


@pytest.mark.parametrize(
    ('text', 'hint'),
    [(8, '8/255'), ('8', '8/255'), (1, '1/255'), (1.0, '1/255'), (True, '1/255'),
     ('0,03', 'like 8/255'), ('1/0', 'like 8/255'),
     ('nan', 'like 8/255'), ('8/', 'like 8/255'), (-0.1, 'negative')],
)  # fmt: skip
def test_parse_eps_rejects_ambiguous_values(text, hint):
    with pytest.raises(UsageError, match=hint):
        parse_eps(text)


@given(
    eps=st.floats(0, 1),
    norm=st.sampled_from(['Linf', 'L2']),
    scale=st.sampled_from([1e-30, 1, 1e30]),
)
def test_starts_and_steps_stay_in_the_budget(eps, norm, scale):
    ball, clean = Ball(eps, norm), torch.rand(4, 3, 5, 5)
    start = ball.draw_start(clean, torch.arange(4), 0)
    gradient = torch.randn_like(clean)
    stepped = ball.step(start, gradient * scale, 2, clean)
    for points in (start, stepped):
        distance = (points - clean).flatten(1).norm(torch.inf if norm == 'Linf' else 2, dim=1)
        assert distance.max() <= eps + 1e-6
        assert 0 <= points.min() <= points.max() <= 1
    torch.testing.assert_close(stepped, ball.step(start, gradient, 2, clean))


def test_projection_supports_per_channel_radii():
    clean = torch.full((1, 2, 1, 1), 0.5)
    assert Ball((0.125, 0.25)).project(clean + 1, clean).flatten().tolist() == [0.625, 0.75]
