import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack_targeted
from torch import nn
from torch.utils.checkpoint import checkpoint

from fgreg_plugin.attacks.ball import Ball
from fgreg_plugin.attacks.gradient_search import Stage, compute_checkpoint_windows, run_stage
from fgreg_plugin.attacks.losses import LOSSES, cross_entropy
from fgreg_plugin.attacks.search import AttackBatch, AttackState
from fgreg_plugin.attacks.square import run_square
from fgreg_plugin.attacks.surrogate import SurrogateModel
from fgreg_plugin.optimization.frozen_model import FrozenModel

from ..helpers import Mapped, make_linear_model


def create_state(model, images, ball, batch_size=64):
    frozen_model = FrozenModel(model, images, batch_size)
    logits = frozen_model.compute_logits(images)
    batch = AttackBatch(images, logits.argmax(1), logits, torch.arange(len(images)))
    return AttackState(SurrogateModel(frozen_model, images.shape[1:]), batch, ball)


def run_attack(state, forward, loss='log_odds', steps=100, temperature=None):
    state.model.optimized = forward
    runs = torch.stack([state.get_robust_indices(), state.batch.logits.topk(2).indices[:, 1]], 1)
    run_stage(state, Stage('test', loss, steps, temperature=temperature), runs, (0,))


def test_checkpoints_match_published_steps():
    ends = [step for step, window in enumerate(compute_checkpoint_windows(100)) if window]
    assert ends == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize('loss', ['ce', 'dlr-targeted'])
@pytest.mark.parametrize('ball', [Ball(0.02), Ball(0.1, 'L2')], ids=['Linf', 'L2'])
def test_apgd_iterates_match_reference_implementation(ball, loss, digits, monkeypatch):
    monkeypatch.setitem(LOSSES, 'ce', cross_entropy)
    actual, expected = [], []
    model, images, _ = digits
    images = images[model(images).softmax(1).amax(1) > 0.98][:8]
    state = create_state(model, images, ball)
    state.scale = torch.ones_like(state.scale)
    forward = Mapped(model, lambda x: actual.append(x.detach().clone()) or x)
    run_attack(state, forward, 'ce' if loss == 'ce' else 'targeted_dlr')
    assert state.robust_mask.all()

    recording_model = Mapped(model, lambda x: expected.append(x.detach().clone()) or x)
    reference = APGDAttack_targeted(
        recording_model, n_iter=100, norm=ball.norm, eps=ball.eps, device='cpu'
    )
    reference.loss = loss
    reference.init_hyperparam(images)
    reference.y_target = state.batch.logits.topk(2).indices[:, 1]
    reference.attack_single_run(images, state.batch.labels, x_init=actual[0])
    # Near the optimum, rounding decides whether a loss rose. By step 45 the size has halved twice.
    distance = (torch.stack(actual[:45]) - torch.stack(expected[:45])).abs().flatten(2).amax(2)
    assert len(actual) == len(expected) == 101
    assert (distance.amax(0) < 1e-4).float().mean() >= 0.75
    assert distance[:20].max() < 1e-4


def test_fooled_images_leave_the_batch(digits):
    model, images, _ = digits
    state, sizes = create_state(model, images, Ball(0.1), batch_size=10), []
    run_attack(state, Mapped(model, lambda x: sizes.append(len(x)) or x), steps=20)
    robust_count = int(state.robust_mask.sum())
    assert 20 < robust_count < 80
    assert max(sizes) == 10
    assert sum(sizes) < 21 * robust_count + 6 * (100 - robust_count)


def test_success_is_verified_on_reference_model_within_ball(digits):
    model, images, _ = digits
    direct_state, inverted_state = (create_state(model, images, Ball(1e-6)) for _ in range(2))
    run_attack(inverted_state, Mapped(model, after=lambda logits: -logits), steps=3)
    assert inverted_state.robust_mask.all()
    direct_state.update_adversarials(
        direct_state.get_robust_indices(), 1 - images, 'outside the budget'
    )
    assert direct_state.robust_mask.all()


def test_successes_are_kept_between_synchronizations(digits):
    model, images, _ = digits
    states = [create_state(model, images, Ball(0.1)) for _ in range(2)]
    states[1].sync_interval = 7
    for state in states:
        run_attack(state, model, steps=10, temperature=0.3)
    assert states[0].fooled_by == states[1].fooled_by
    is_fooled = model(states[1].adversarial).argmax(1) != states[1].batch.labels
    assert torch.equal(is_fooled, ~states[1].robust_mask)


@pytest.mark.parametrize('relu', [torch.relu, nn.ReLU(inplace=True), lambda x: (x.relu_(), x)[1]])
def test_smoothing_keeps_values_and_gives_the_derivative_of_softplus(relu):
    images = torch.rand(3, 1, 2, 2)
    model = Mapped(nn.Flatten(), lambda x: relu(x - 0.5))
    surrogate = create_state(model, images, Ball(0.1)).surrogate
    logits, _, gradient = surrogate.backpropagate(images, lambda z: z.sum(1), temperature=0.2)
    assert torch.equal(logits, model(images))
    for image, actual in zip(images, gradient):
        inputs = (image - 0.5).requires_grad_()
        beta = 1 / (0.2 * inputs.abs().mean().item())
        nn.functional.softplus(inputs, beta).sum().backward()
        torch.testing.assert_close(actual, inputs.grad)


def test_activation_checkpointing_keeps_the_exact_gradient(digits):
    class CheckpointedModel(Mapped):
        def forward(self, images):
            return checkpoint(self.model, images, use_reentrant=False)

    model, images = digits[0], digits[1][:4]
    surrogate = create_state(CheckpointedModel(model), images, Ball(0.1)).surrogate
    actual = surrogate.backpropagate(images, lambda z: z[:, 0], temperature=0.3)[2]
    expected = torch.func.grad(lambda x: model(x)[:, 0].sum())(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(('ball', 'min_fraction'), [(Ball(0.02), 0.97), (Ball(0.1, 'L2'), 0.7)])
def test_square_approaches_the_optimum_of_a_linear_model(ball, min_fraction):
    model, images = make_linear_model(2), 0.2 + 0.6 * torch.rand(8, 1, 6, 6)
    state = create_state(model, images, ball)
    points, _ = run_square(state, torch.arange(8), 600, 0, 'square')
    order = torch.inf if ball.norm == 'Linf' else 2
    assert (points - images).flatten(1).norm(order, dim=1).max() <= ball.eps + 1e-6
    weight, labels = model[1].weight.detach(), state.batch.labels
    direction = weight[1 - labels] - weight[labels]
    gains = ((points - images).flatten(1) * direction).sum(1)
    max_gains = ball.eps * direction.norm(1 if ball.norm == 'Linf' else 2, dim=1)
    assert (gains >= min_fraction * max_gains).all()
