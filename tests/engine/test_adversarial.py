from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine import dist
from mmengine.hooks import Hook
from mmpretrain.registry import MODELS

from fgreg_plugin import UsageError, evaluate_robustness, load
from fgreg_plugin.attacks.pgd import run_madry_pgd, run_n_fgsm
from fgreg_plugin.engine.adversarial import BEST_FILE, hook
from fgreg_plugin.engine.adversarial.objective import AdversarialConfig, AdversarialLoss
from fgreg_plugin.engine.adversarial.probe import ProbeResult, run_probe, select_held_out
from fgreg_plugin.engine.fast import FastTrainLoop
from fgreg_plugin.training.experiment import build_runner
from tests.helpers import (
    build_stock_runner,
    make_data_samples,
    make_linear_model,
    make_tiny_config,
)
from tests.processes import PROCESS_COUNT, run_distributed

EPS = 0.05
MEAN, STD = [120.0, 100.0, 90.0], [60.0, 50.0, 40.0]
METHODS = [dict(method='nfgsm'), dict(method='pgd', steps=2), dict(method='trades', steps=2)]
ACAD_HOOK, EMA_HOOK = dict(type='ACADHook'), dict(type='EMAHook', momentum=0.3)


def create_config(name, work_dir, adversarial=None, **options):
    settings = dict(type='AdversarialHook', eps=EPS, held_out=16) | (adversarial or {})
    return make_tiny_config(name, work_dir, **{'default_hooks.adversarial': settings}, **options)


def run_training(cfg, *hooks):
    runner = build_runner(cfg)
    for item in hooks:
        runner.register_hook(item)
    runner.train()
    return runner


def read_checkpoint(path):
    return torch.load(path, weights_only=False)


def build_color_classifier():
    torch.manual_seed(0)
    settings = dict(
        type='mmpretrain.ImageClassifier',
        data_preprocessor=dict(type='ClsDataPreprocessor', mean=MEAN, std=STD, to_rgb=True),
        backbone=dict(type='CompactResNet', widths=(8, 16), depths=(1, 1)),
        neck=dict(type='GlobalAveragePooling'),
        head=dict(type='LinearClsHead', in_channels=16, num_classes=5),
    )
    return MODELS.build(settings).train()


def normalize(images):
    return (images * 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def compute_published_loss(method, network, x, y):
    """Each paper's algorithm, written out. `network` takes normalised images."""

    def logits(images):
        return network(normalize(images))

    def compute_gradient_sign(loss, point):
        point = point.detach().requires_grad_()
        return torch.autograd.grad(loss(point), point)[0].sign()

    def kl(clean, other):
        return (clean.softmax(1) * (clean.log_softmax(1) - other.log_softmax(1))).sum(1)

    def cross_entropy(point):
        return F.cross_entropy(logits(point), y)

    if method == 'nfgsm':
        point = (x + torch.empty_like(x).uniform_(-2 * EPS, 2 * EPS)).clamp(0, 1)
        return cross_entropy(
            (point + EPS * compute_gradient_sign(cross_entropy, point)).clamp(0, 1)
        )
    network.eval()
    if method == 'pgd':
        point, loss = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1), cross_entropy
    else:
        clean = logits(x).detach()
        point, loss = x + 0.001 * torch.randn_like(x), lambda p: kl(clean, logits(p)).sum()
    for _ in range(10):
        point = (
            (point + EPS / 4 * compute_gradient_sign(loss, point))
            .clamp(x - EPS, x + EPS)
            .clamp(0, 1)
        )
    network.train()
    if method == 'pgd':
        return cross_entropy(point)
    clean = logits(x)
    return F.cross_entropy(clean, y) + 6 * kl(clean, logits(point)).mean()


@pytest.mark.parametrize('method', ['nfgsm', 'pgd', 'trades'])
def test_loss_and_gradient_match_published_algorithm(method):
    classifier, reference = build_color_classifier().double(), build_color_classifier().double()
    if method != 'nfgsm':  # the search runs on an fp32 copy
        classifier, reference = classifier.float(), reference.float()
    images = torch.rand(6, 3, 8, 8, dtype=classifier.head.fc.weight.dtype)
    labels = torch.tensor([0, 1, 2, 3, 4, 0])
    loss = AdversarialLoss(classifier, AdversarialConfig.from_options(dict(eps=EPS, method=method)))
    torch.manual_seed(1)
    actual = sum(loss(normalize(images), make_data_samples(labels)).values())
    assert all(weight.grad is None and weight.requires_grad for weight in classifier.parameters())
    assert all(module.training for module in classifier.modules())
    torch.manual_seed(1)
    expected = compute_published_loss(method, reference, images, labels)
    (actual + expected).backward()
    tolerance = 0.05 if method == 'trades' else 1e-3  # its first signs are those of rounding
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    error = (classifier.head.fc.weight.grad - reference.head.fc.weight.grad).norm()
    assert error < tolerance * reference.head.fc.weight.grad.norm()


def test_on_a_linear_model_the_attacks_reach_the_worst_corner():
    model, labels = make_linear_model(2), torch.tensor([0, 1, 1, 0])
    images = torch.rand(4, 1, 6, 6)
    weight = model[1].weight.detach()
    worst = (images + EPS * (weight[1 - labels] - weight[labels]).sign().view_as(images)).clamp(
        0, 1
    )
    torch.testing.assert_close(run_n_fgsm(model, images, labels, EPS, noise=0), worst)
    actual = run_madry_pgd(model, images, labels, EPS, steps=10, step_size=0.25)
    torch.testing.assert_close(actual, worst)
    distance = (run_n_fgsm(model, images, labels, EPS, noise=2) - images).abs().max()
    assert 2 * EPS < distance <= 3 * EPS + 1e-6


class GradientCheckHook(Hook):
    """Checks ACAD's stored gradient against the one backward pass that should have made it."""

    def before_train(self, runner):
        self.seen, self.steps = [], 0
        self.acad = runner.model.head.classifier
        self.acad.fc.weight.register_hook(lambda gradient: self.seen.append(gradient.clone()))

    def after_train_iter(self, runner, **batch):
        self.steps += 1
        assert len(self.seen) == self.steps
        assert torch.equal(self.acad.prev_weight_grad, self.seen[-1])


@pytest.mark.parametrize('settings', METHODS)
def test_acad_captures_only_the_training_pass(settings, tmp_path):
    check = GradientCheckHook()
    runner = run_training(create_config('acad_digits', tmp_path, settings), check)
    assert isinstance(runner.train_loop, FastTrainLoop)
    assert check.steps == 6
    assert 'loss' not in vars(runner.model)


@pytest.mark.parametrize(
    ('name', 'settings', 'options'),
    [
        ('sps_digits', METHODS[2], {'model.head.acad': {}, 'custom_hooks': [ACAD_HOOK]}),
        ('sps_digits', METHODS[1], {'fast': False}),
        ('acad_digits', METHODS[2], {'fast.bf16': True}),
        ('plain_digits', dict(held_out=50), {'train_dataloader.drop_last': True}),
        ('acad_digits', METHODS[0], {'compile': dict(backend='eager')}),
        ('plain_digits', METHODS[0], {'model.train_cfg.augments': dict(type='CutMix', alpha=1.0)}),
        (
            'plain_digits',
            METHODS[0],
            {'fast': False, 'model.train_cfg.augments': dict(type='Mixup', alpha=1.0)},
        ),
        (
            'plain_digits',
            METHODS[0],
            {
                'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=4, val_interval=3),
                'param_scheduler': None,
            },
        ),
    ],
)
def test_hook_combines_with_other_settings(name, settings, options, tmp_path):
    runner = run_training(create_config(name, tmp_path, settings, **options))
    assert runner.message_hub.get_scalar('train/loss').current() > 0
    assert load(tmp_path / BEST_FILE)(torch.rand(2, 1, 8, 8)).isfinite().all()


def test_hook_makes_a_model_robust(tmp_path):
    def measure_robust_accuracy(directory, cfg):
        runner = run_training(cfg)
        items = [runner.val_dataloader.dataset[index] for index in range(60)]
        images = torch.stack([item['inputs'] for item in items]) / 255
        labels = torch.cat([item['data_samples'].gt_label for item in items])
        model = load(tmp_path / directory / 'epoch_5.pth')
        return evaluate_robustness(model, images, labels, eps=0.15).robust_accuracy

    options = {
        'model.backbone.widths': (8, 16, 32),
        'model.head.in_channels': 32,
        'train_cfg.max_epochs': 5,
        'train_cfg.val_interval': 5,
        'train_dataloader.dataset.indices': 512,
        'val_dataloader.dataset.indices': 60,
    }
    plain = measure_robust_accuracy(
        'a', make_tiny_config('plain_digits', tmp_path / 'a', **options)
    )
    cfg = create_config('plain_digits', tmp_path / 'b', dict(eps=0.15), **options)
    assert measure_robust_accuracy('b', cfg) > plain + 15


def test_the_probes_images_are_never_trained_on(tmp_path):
    cfg = create_config('plain_digits', tmp_path)
    cfg.train_dataloader.dataset = dict(
        type='RepeatDataset', times=2, dataset=cfg.train_dataloader.dataset
    )
    runner = build_runner(cfg)
    kept = runner.train_dataloader.dataset.dataset
    held = next(item for item in runner.hooks if isinstance(item, hook.AdversarialHook)).held_out
    pixels = [{d.get_data_info(i)['img'].tobytes() for i in range(len(d))} for d in (kept, held)]
    assert [len(item) for item in pixels] == [48, 16]
    assert not pixels[0] & pixels[1]
    assert isinstance(runner.cfg.train_dataloader.dataset.dataset, dict)


@pytest.mark.parametrize('seed', range(20))
def test_held_out_images_are_spread_and_leave_every_class_one(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(12, size=rng.integers(20, 300)) ** 2
    available = np.maximum(np.bincount(labels) - 1, 0)
    count = int(rng.integers(1, available.sum() + 1))
    indices = select_held_out(labels, count)
    taken = np.bincount(labels[indices], minlength=len(available))
    assert len(set(indices)) == count
    assert (taken <= available).all()
    assert (abs(taken - available * count / available.sum()) <= 1).all()
    with pytest.raises(UsageError, match='can be held out'):
        select_held_out(labels, available.sum() + 1)


def test_catastrophic_overfitting_is_reported_and_the_best_checkpoint_survives_a_resume(
    tmp_path, monkeypatch
):
    results = iter([(14, 13, 12), (15, 11, 10), (16, 15, 1), (16, 10, 9)])
    monkeypatch.setattr(hook, 'run_probe', lambda *_, bf16: ProbeResult(16, *next(results)))
    options = {'train_cfg.max_epochs': 3, 'log_level': 'WARNING'}
    runner = run_training(create_config('plain_digits', tmp_path, **options))
    with open(runner.logger._log_file) as log:
        assert log.read().count('Catastrophic overfitting') == 1
    options = {'train_cfg.max_epochs': 4, 'resume': True}
    run_training(create_config('plain_digits', tmp_path, **options))
    assert next(results, None) is None
    assert read_checkpoint(tmp_path / BEST_FILE)['meta']['epoch'] == 2


def test_stored_keys_match_version_1(tmp_path):
    runner = run_training(create_config('plain_digits', tmp_path))
    stored = read_checkpoint(tmp_path / 'best_robust.pth')['message_hub']['runtime_info']
    (eps, image_count), score = stored['best_robust']
    assert (eps, image_count, type(score)) == (EPS, 16, int)
    logs = ''.join(path.read_text() for path in Path(runner.log_dir).rglob('*.json'))
    assert all(f'"probe/{name}"' in logs for name in ('clean', 'fgsm', 'pgd'))


@pytest.mark.parametrize(
    ('directory', 'settings'), [('a', dict(eps=2 * EPS)), ('a', dict(held_out=8)), ('b', {})]
)
def test_best_score_resets_if_probe_or_file_changes(directory, settings, tmp_path, monkeypatch):
    scores = iter([16, 4])
    monkeypatch.setattr(
        hook,
        'run_probe',
        lambda _, images, *rest, bf16: ProbeResult(len(images), *[next(scores)] * 3),
    )
    run_training(create_config('plain_digits', tmp_path / 'a', **{'train_cfg.max_epochs': 1}))
    start = dict(resume=True, load_from=str(tmp_path / 'a' / 'epoch_1.pth'))
    run_training(create_config('plain_digits', tmp_path / directory, settings, **start))
    assert read_checkpoint(tmp_path / directory / BEST_FILE)['meta']['epoch'] == 2


def test_with_ema_the_average_is_probed_and_kept(tmp_path, monkeypatch):
    probed = []

    def record_call(classifier, *args, **options):
        probed.append(deepcopy(classifier.state_dict()))
        return run_probe(classifier, *args, **options)

    monkeypatch.setattr(hook, 'run_probe', record_call)
    cfg = create_config('acad_digits', tmp_path, custom_hooks=[ACAD_HOOK, EMA_HOOK])
    runner = run_training(cfg)
    best = read_checkpoint(tmp_path / BEST_FILE)
    torch.testing.assert_close(dict(best['state_dict']), dict(probed[best['meta']['epoch'] - 1]))
    name = 'head.classifier.fc.weight'
    assert not torch.equal(probed[-1][name], runner.model.state_dict()[name])


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    options = dict(adversarial=dict(warmup=0.9), custom_hooks=[ACAD_HOOK, EMA_HOOK])
    run_training(create_config('acad_digits', tmp_path / 'a', **options))
    start = dict(resume=True, load_from=str(tmp_path / 'a' / 'epoch_1.pth'))
    run_training(create_config('acad_digits', tmp_path / 'b', **options, **start))
    first, second = (
        read_checkpoint(tmp_path / name / 'epoch_2.pth')['state_dict'] for name in 'ab'
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def check_distributed_training(work_dir):
    """Train with each method, with ACAD inside SPS."""
    for settings in METHODS:
        directory = work_dir / settings['method']
        options = {'launcher': 'pytorch', 'model.head.acad': {}, 'custom_hooks': [ACAD_HOOK]}
        with patch.object(hook, 'run_probe', wraps=run_probe) as record_call:
            runner = run_training(create_config('sps_digits', directory, settings, **options))
        assert runner.world_size == PROCESS_COUNT
        acad = runner.classifier.head.classifier.high
        for tensor in (*runner.classifier.parameters(), acad.prev_weight_grad):
            first, *others = dist.all_gather(tensor.detach().contiguous())
            assert all(torch.equal(first, other) for other in others)
        distributed_result = run_probe(*record_call.call_args.args)
        if dist.is_main_process():
            with patch('torch.distributed.is_initialized', return_value=False):
                assert run_probe(*record_call.call_args.args) == distributed_result
    torch.distributed.destroy_process_group()


def test_two_processes_keep_equal_weights_and_probe_as_one_does(tmp_path):
    run_distributed(check_distributed_training, tmp_path)
    assert all((tmp_path / settings['method'] / BEST_FILE).is_file() for settings in METHODS)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(), 'eps above 0'),
        (dict(eps=8), 'write 8/255'),
        (dict(eps=EPS, method='fgsm'), 'nfgsm, pgd, trades'),
        (dict(eps=EPS, steps=7), "does not use steps with method='nfgsm'"),
        (dict(eps=EPS, method='pgd', steps=2.5), 'integer for steps'),
        (dict(eps=EPS, method='pgd', steps=0), 'above 0'),
        (dict(eps=EPS, noise='2'), 'number for noise'),
        (dict(eps=EPS, warmup=5), 'at most 1'),
        (dict(epsilon=EPS), 'no option epsilon'),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        AdversarialConfig.from_options(options)


def test_upstream_runner_trains_only_without_the_probe(tmp_path):
    count = {'model.head.num_classes': 10}
    with pytest.raises(UsageError, match='FGRegRunner'):
        build_stock_runner(create_config('plain_digits', tmp_path, **count)).train()
    settings = dict(method='trades', steps=1, held_out=0)
    runner = build_stock_runner(create_config('plain_digits', tmp_path, settings, **count))
    runner.train()
    assert runner.message_hub.get_scalar('train/loss_trades').current() > 0


def test_none_disables_hook_and_duplicate_is_rejected(tmp_path):
    cfg = create_config('plain_digits', tmp_path)
    cfg.custom_hooks = [cfg.default_hooks.adversarial]
    with pytest.raises(UsageError, match='two AdversarialHooks'):
        run_training(cfg)
    cfg.custom_hooks, cfg.default_hooks.adversarial = [], None
    assert len(run_training(cfg).train_dataloader.dataset) == 64
    assert not (tmp_path / BEST_FILE).exists()
