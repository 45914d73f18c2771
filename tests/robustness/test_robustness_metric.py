import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from art.estimators.classification import PyTorchClassifier
from mmpretrain.registry import MODELS

from fgreg_plugin import PixelModel, UsageError, evaluate_robustness
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import build_runner

from ..helpers import Mapped, build_stock_runner, make_tiny_config

METRIC = dict(type='Robustness', eps=0.1, attacks=['fgsm', 'pgd'])


def test_the_metric_agrees_with_python_and_with_art_and_flags_acad(trained_acad, tmp_path):
    cfg = read_config(str(trained_acad[0]))
    cfg.merge_from_dict({'work_dir': str(tmp_path), 'load_from': str(trained_acad[1])})
    cfg.model.head.num_classes, cfg.test_evaluator = 10, [dict(type='Accuracy'), METRIC]
    runner = build_stock_runner(cfg)
    metrics = runner.test()
    assert metrics['robustness/clean'] == pytest.approx(metrics['accuracy/top1'])
    assert metrics['robustness/reliable'] <= metrics['robustness/pgd'] < metrics['robustness/clean']

    report = evaluate_robustness(runner.model, runner.test_dataloader, eps=0.1, attacks='pgd')
    assert report.robust_accuracy == metrics['robustness/reliable']
    assert report.accuracy('pgd') == metrics['robustness/pgd']
    assert 'saturated softmax' in report.flagged
    assert metrics['robustness/untrusted'] == 0

    dataset, head = runner.test_dataloader.dataset, runner.model.cpu().head
    images = np.stack([dataset[i]['inputs'].numpy() for i in range(len(dataset))]) / np.float32(255)
    calibrated = Mapped(runner.model, after=lambda logits: logits * head.classifier.keep_rate)
    art = PyTorchClassifier(
        calibrated,
        torch.nn.CrossEntropyLoss(),
        (1, 8, 8),
        10,
        clip_values=(0, 1),
        device_type='cpu',
    )
    labels = dataset.get_gt_labels()
    predictions = art.predict(FastGradientMethod(art, eps=0.1).generate(images, labels)).argmax(1)
    assert metrics['robustness/fgsm'] == pytest.approx(100 * (predictions == labels).mean())


@pytest.mark.parametrize('name', ['acad_digits', 'sps_digits'])
def test_attack_in_validation_does_not_change_training(name, tmp_path):
    def train(evaluator):
        # Three steps to an update, so that a gradient is pending when validation starts.
        options = {'optim_wrapper.accumulative_counts': 3, 'val_evaluator': evaluator}
        options['model.train_cfg'] = dict(augments=dict(type='Mixup', alpha=1.0))
        cfg = make_tiny_config(name, tmp_path / str(len(evaluator)), **options)
        return build_runner(cfg).train().state_dict()

    accuracy, rounding = dict(type='Accuracy'), 1e-4 if torch.cuda.is_available() else 0
    torch.testing.assert_close(train([accuracy, METRIC]), train([accuracy]), rtol=0, atol=rounding)


def test_under_ema_the_averaged_weights_are_attacked(tmp_path):
    hooks = [dict(type='EMAHook', momentum=1e-6, evaluate_on_origin=True)]
    evaluator = [dict(type='Accuracy'), dict(type='Robustness', eps=0, checks=False)]
    options = {'custom_hooks': hooks, 'val_evaluator': evaluator, 'train_cfg.max_epochs': 8}
    runner = build_runner(make_tiny_config('plain_digits', tmp_path, **options))
    runner.train()
    logged = {key: history.current() for key, history in runner.message_hub.log_scalars.items()}
    assert logged['val/accuracy/top1'] != logged['val/accuracy/top1_origin']
    for suffix in ('', '_origin'):
        top1 = logged[f'val/accuracy/top1{suffix}']
        assert logged[f'val/robustness/clean{suffix}'] == pytest.approx(top1)


def test_the_pixel_model_includes_the_preprocessing():
    mean, std = [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
    classifier = MODELS.build(
        dict(
            type='ImageClassifier',
            data_preprocessor=dict(mean=mean, std=std, to_rgb=True),
            backbone=dict(type='CompactResNet', widths=(8,), depths=(1,)),
            head=dict(type='ACADClsHead', num_classes=4, in_channels=8),
        )
    ).eval()
    bgr, model = torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8), PixelModel(classifier)
    rgb = model.convert_pipeline_output(bgr)
    assert torch.equal(rgb[:, 0], bgr[:, 2] / 255)
    scores = torch.stack([item.pred_score for item in classifier.test_step({'inputs': bgr})])
    torch.testing.assert_close(model(rgb).softmax(1), scores)
    z = (rgb * 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    torch.testing.assert_close(PixelModel(classifier, raw=True)(rgb), classifier(z))
    with pytest.raises(UsageError, match='Remove Normalize'):
        model.convert_pipeline_output(z)


def test_a_backbone_with_activation_checkpointing_is_attacked_and_moves_device():
    classifier = MODELS.build(
        dict(
            type='ImageClassifier',
            backbone=dict(type='ResNet', depth=18, base_channels=8, stem_channels=8, with_cp=True),
            head=dict(type='ACADClsHead', num_classes=4, in_channels=64),
        )
    )
    model, images = PixelModel(classifier).eval(), torch.rand(2, 3, 32, 32)
    report = evaluate_robustness(model, images, model(images).argmax(1), eps=0.5, checks=False)
    assert report.robust_accuracy < report.clean_accuracy
    assert classifier.backbone.layer1[0].with_cp
    assert model.to('meta').classifier.data_preprocessor.device.type == 'meta'


def test_dataset_options_are_recorded(tmp_path):
    metric = dict(type='Robustness', eps=0, checks=False)
    options = {'test_evaluator': [metric], 'test_dataloader.dataset.metainfo': {'fold': 3}}
    runner = build_runner(make_tiny_config('plain_digits', tmp_path, **options))
    runner.test()
    assert runner.test_evaluator.metrics[0].report.settings['data'] == {'fold': 3}


def test_untrusted_accuracy_is_logged_as_such(tmp_path):
    options = {'test_evaluator': [dict(type='Robustness', eps=0)], 'log_level': 'WARNING'}
    runner = build_runner(make_tiny_config('plain_digits', tmp_path, **options))
    runner.model.head.register_forward_hook(lambda module, args, logits: logits.softmax(1))
    assert runner.test()['robustness/untrusted'] == 1
    assert 'WARNING - Do not trust' in next(tmp_path.glob('*/*.log')).read_text()


def test_cifar_configs_follow_the_authors_script():
    cfg = read_config('acad_r18_cifar10')
    expected_std = [255 * std for std in (0.2023, 0.1994, 0.2010)]
    assert cfg.data_preprocessor.std == pytest.approx(expected_std, abs=0.01)
    assert cfg.train_dataloader.drop_last
    assert read_config('acad_r18_cifar100').train_dataloader.drop_last
