import pytest
import torch
import torch.nn.functional as F

from fgreg_plugin import SPSMidLevelHead, UsageError
from fgreg_plugin.nn import partial_swap

from ..helpers import make_data_samples

LABELS = torch.tensor([0, 2, 1, 2])


def make_stages():
    return tuple(torch.randn(4, c, s, s).double().requires_grad_() for c, s in ((6, 3), (8, 2)))


def compute_mid_features(branch, maps):
    weight, bias = branch.conv.weight[:, :, 0, 0], branch.conv.bias
    activations = (torch.einsum('oc,bchw->bohw', weight, maps) + bias[:, None, None]).clamp(min=0)
    return activations.flatten(2).max(2).values


@pytest.mark.parametrize('released', [False, True])
@pytest.mark.parametrize('branches', [1, 2, 3])
def test_loss_matches_the_equations_forward_and_backward(branches, released):
    head = SPSMidLevelHead(3, (6, 8), num_mid_branches=branches, high_loss_weight=0.7).double()
    head.classifier.set_progress(0.4 if released else 0.37)
    mid, high = make_stages()
    torch.manual_seed(1)
    loss = sum(head.loss((mid, high), make_data_samples(LABELS)).values())

    torch.manual_seed(1)
    expected = 0.7 * F.cross_entropy(head.classifier.high(high.mean((2, 3))), LABELS)
    for branch in head.classifier.mid:
        f = compute_mid_features(branch, mid if released else mid.detach())
        # Replaying the draws on row numbers shows which partner and mask each sample got.
        source_rows = partial_swap(torch.arange(4)[:, None].expand(3, 4, 6), (0.3, 0.5))
        for t in range(3):
            for i in range(4):
                keep = source_rows[t, i] == i
                j = int(source_rows[t, i][~keep][0]) if not keep.all() else i
                swapped = keep * f[i] + ~keep * f[j]
                expected = expected - branch.fc(swapped).softmax(0)[LABELS[i]].log() / 4

    torch.testing.assert_close(loss, expected)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(value, [mid, high, *head.parameters()], materialize_grads=True)
        for value in (loss, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)
    assert actual_gradients[0].any() == released


@pytest.mark.parametrize('predict_from', ['fusion', 'mid', 'high'])
@pytest.mark.parametrize('acad', [None, {}])
def test_inference_averages_the_noise_free_branches(acad, predict_from):
    head = SPSMidLevelHead(3, (6, 8), num_mid_branches=2, acad=acad, predict_from=predict_from)
    mid, high = make_stages()
    classifier = head.double().eval().classifier
    mids = [branch.fc(compute_mid_features(branch, mid)) for branch in classifier.mid]
    high_logits = classifier.high(high.mean((2, 3))) * (1 if acad is None else 0.5)
    expected = {'high': high_logits, 'mid': sum(mids) / 2, 'mid1': mids[0], 'mid2': mids[1]}
    expected['fusion'] = (high_logits + sum(mids)) / 3

    torch.testing.assert_close(head((mid, high)), expected[predict_from])
    for row, sample in enumerate(head.predict((mid, high))):
        torch.testing.assert_close(sample.pred_score, expected[predict_from][row].softmax(0))
        assert sample.branch_labels == {k: z[row].argmax() for k, z in expected.items()}


def test_mid_gradient_is_not_detached_at_inference():
    mid, high = make_stages()
    SPSMidLevelHead(3, (6, 8)).double().eval()((mid, high)).sum().backward()
    assert mid.grad.any()


@pytest.mark.parametrize(
    ('noise', 'add_noise'),
    [
        ('none', lambda f: f),
        ('dropout', lambda f: F.dropout(f, 0.5)),
        ('alpha_dropout', lambda f: F.alpha_dropout(f, 0.4, training=True)),
    ],
)
def test_noise_controls_replace_the_swap(noise, add_noise):
    head, (mid, high) = SPSMidLevelHead(3, (6, 8), noise=noise).double(), make_stages()
    (branch,) = head.classifier.mid
    torch.manual_seed(1)
    loss = head.loss((mid, high), make_data_samples(LABELS))['loss_mid']
    torch.manual_seed(1)
    expected = F.cross_entropy(branch.fc(add_noise(compute_mid_features(branch, mid))), LABELS)
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize(
    'options',
    [
        {'noise': 'shuffle'},
        {'swap_ratio': (0.5, 0.3)},
        {'release_at': 60},
        {'drop_rate': 0.5},
        {'in_channels': 8},
    ],
    ids=str,
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        SPSMidLevelHead(**{'num_classes': 3, 'in_channels': (6, 8)} | options)
