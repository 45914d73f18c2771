from itertools import combinations

import pytest
import torch

from fgreg_plugin import ACADClsHead, UsageError

from ..helpers import make_data_samples

SUBSETS = [subset for size in range(4) for subset in combinations('fWG', size)]


def compute_reference_logits(head, f, terms, mask):
    """Compute Eqs. 1-8 one sample at a time. `mask` is None at inference."""
    weights = dict(head.classifier.named_parameters())
    W = head.prev_weight if head.training else weights['fc.weight'].detach()
    rows = []
    for index, features in enumerate(f):
        c = torch.zeros_like(features)
        if 'f' in terms:
            c = c + weights['alpha.f'] * features
        if 'W' in terms:
            h_w = sum(a * row for a, row in zip(weights['compress_weight.weight'][0], W))
            c = c + weights['alpha.W'] * (h_w + weights['compress_weight.bias'])
        if 'G' in terms and head.training:
            G = head.prev_weight_grad
            c = c + weights['alpha.G'] * sum(
                a * g for a, g in zip(weights['compress_gradient.weight'][0], G)
            )
        v = 1
        if terms:
            hidden = weights['mlp.0.weight'] @ c + weights['mlp.0.bias']
            v = 1 / (1 + torch.exp(-(weights['mlp.1.weight'] @ hidden + weights['mlp.1.bias'])))
        fused = features * v * (1 if mask is None else mask[index])
        rows.append(weights['fc.weight'] @ fused + weights['fc.bias'])
    return torch.stack(rows)


@pytest.mark.parametrize('mode', ['train', 'train without dropout', 'eval'])
@pytest.mark.parametrize('terms', SUBSETS, ids=str)
def test_loss_and_gradients_match_the_equations(terms, mode):
    head = ACADClsHead(5, 32, characteristics=terms, dropout='without' not in mode).double()
    head.train(mode != 'eval')
    with torch.no_grad():
        for tensor in (*head.parameters(), head.prev_weight, head.prev_weight_grad):
            tensor.normal_(std=0.4)
    f = (torch.rand(6, 32).double() + 0.1).requires_grad_()
    labels = torch.randint(5, (6,))
    calls = []
    head.fc.register_forward_hook(lambda _, inputs, logits: calls.append((inputs[0], logits)))

    loss = head.loss((f,), make_data_samples(labels))['loss']

    ((fc_input, logits),) = calls
    expected = compute_reference_logits(head, f, terms, fc_input != 0 if mode == 'train' else None)
    expected_loss = -expected.softmax(1)[range(6), labels].log().mean()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(loss, expected_loss)
    # In training every parameter must be used, or DDP fails.
    actual_gradients, expected_gradients = (
        torch.autograd.grad(value, [f, *head.parameters()], materialize_grads=mode == 'eval')
        for value in (loss, expected_loss)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


def test_dropout_uses_per_unit_rates_without_rescaling():
    head = ACADClsHead(3, 8)
    torch.nn.init.normal_(head.classifier.mlp[1].bias, std=3)
    f = torch.ones(20_000, 8)
    v = head.classifier.compute_attention(f)[0]
    output = head.pre_logits((f,))
    torch.testing.assert_close((output == 0).float().mean(0), 0.6 * v + 0.2, atol=0.015, rtol=0)
    torch.testing.assert_close(output.amax(0), v)


@pytest.mark.parametrize('dropout', [True, False])
def test_scores_are_calibrated_by_the_saved_keep_rate(dropout):
    head, f = ACADClsHead(4, 16, dropout=dropout), torch.rand(64, 16) * 9
    torch.nn.init.constant_(head.classifier.mlp[1].bias, 2)
    keep_rate = 1 - (0.6 * head.classifier.compute_attention(f) + 0.2).mean() if dropout else 1
    for _ in range(150):
        head((f,))
    loaded = ACADClsHead(4, 16, dropout=dropout).eval()
    loaded.load_state_dict(head.state_dict())
    scores = torch.stack([sample.pred_score for sample in loaded.predict((f,))])
    torch.testing.assert_close(scores, (loaded((f,)) * keep_rate).softmax(1))


def test_history_starts_from_current_weight_and_zero_gradient():
    head = ACADClsHead(5, 64, init_cfg=dict(type='Constant', layer='Linear', val=0.25))
    head.init_weights()
    assert (head.prev_weight == 0.25).all()
    assert not head.prev_weight_grad.any()
    assert [float(alpha.detach()) for alpha in head.classifier.alpha.values()] == [1, 1, 1]
    assert head.classifier.mlp[0].out_features == 64 // 16


def test_gain_4_matches_the_feature_scale_of_a_plain_head():
    torch.manual_seed(0)
    head, f = ACADClsHead(3, 64, gain=4), torch.rand(512, 64)
    assert head.pre_logits((f,)).mean().item() == pytest.approx(f.mean().item(), rel=0.05)
    head.classifier.fc.bias.data.zero_()
    default_head = ACADClsHead(3, 64)
    default_head.load_state_dict(head.state_dict())
    torch.testing.assert_close(head.eval()((f,)), 4 * default_head.eval()((f,)))


def test_training_without_gradient_capture_raises():
    head, f = ACADClsHead(3, 8), torch.rand(4, 8)
    head((f,)).sum().backward()
    head((f,))  # still valid: no weight has changed
    torch.optim.SGD(head.parameters(), 0.1).step()
    with pytest.raises(UsageError, match='ACADHook'):
        head((f,))


@pytest.mark.parametrize(
    'options',
    [
        {'characteristics': ['w']},
        {'gamma': 0.9},
        {'gain': 0},
        {'num_classes': 0},
        {'layout': 'CHW'},
    ],
    ids=str,
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        ACADClsHead(**{'num_classes': 3, 'in_channels': 8} | options)
