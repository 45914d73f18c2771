import mmcv
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmpretrain.registry import TRANSFORMS

from fgreg_plugin import UsageError
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config


def test_the_class_count_comes_from_the_data_and_is_saved(tmp_path):
    runner = build_runner(make_tiny_config('plain_digits', tmp_path))
    assert runner.model.head.fc.out_features == 10
    runner.train()
    assert 'num_classes=10' in (tmp_path / 'plain_digits.py').read_text()


def test_a_class_count_that_disagrees_is_rejected(tmp_path):
    runner = build_runner(
        make_tiny_config('plain_digits', tmp_path, **{'model.head.num_classes': 200})
    )
    with pytest.raises(UsageError, match='num_classes=200, but the data has 10'):
        runner.train()


def test_other_classes_in_validation_or_a_checkpoint_are_rejected(trained_acad, tmp_path):
    names = {'classes': [*'0123456798']}
    cfg = make_tiny_config('acad_digits', tmp_path, **{'val_dataloader.dataset.metainfo': names})
    with pytest.raises(UsageError, match="label 8 is '8' in the training data"):
        build_runner(cfg).train()
    cfg.merge_from_dict({'test_dataloader.dataset.metainfo': names})
    cfg.load_from = str(trained_acad[1])
    with pytest.raises(UsageError, match=r"label 8 is '8' in .*epoch_5\.pth"):
        build_runner(cfg).test()


def test_sps_releases_its_gradient_at_the_same_share_after_resume(tmp_path):
    class Watch(Hook):
        def after_train_iter(self, runner, **_):
            released[runner.iter] = bool(runner.model.head.classifier.is_released)

    released = {}
    for options, steps in (({}, range(8)), ({'resume': True}, range(4, 8))):
        if options:
            options['load_from'] = str(tmp_path / 'epoch_1.pth')
        runner = build_runner(make_tiny_config('sps_digits', tmp_path, **options))
        runner.register_hook(Watch())
        released.clear()
        runner.train()
        assert released == {step: step >= 8 * 60 / 160 for step in steps}


def test_validation_logs_this_epochs_loss_and_each_branch(tmp_path):
    runner = build_runner(make_tiny_config('sps_digits', tmp_path))
    model = runner.train()
    logged, _ = runner.log_processor.get_log_after_epoch(runner, 1, 'val')

    data = model.data_preprocessor(next(iter(runner.val_dataloader)))
    labels = torch.cat([sample.gt_label for sample in data['data_samples']])
    mid, high = model.backbone(data['inputs'])
    logits = model.head.classifier.compute_branch_logits(mid, high.mean((2, 3)))
    loss = F.cross_entropy(logits['fusion'], labels).item()
    assert logged['loss/cross_entropy'] == pytest.approx(loss, rel=1e-4)
    for name in ('mid', 'high', 'fusion'):
        accuracy = 100 * (logits[name].argmax(1) == labels).float().mean().item()
        assert logged[f'accuracy/{name}'] == pytest.approx(accuracy)
    assert logged['accuracy/top1'] == pytest.approx(logged['accuracy/fusion'])


def test_a_negative_hue_shift_turns_red_towards_magenta():
    red = np.tile(np.uint8([0, 0, 255]), (2, 2, 1))
    jitter = TRANSFORMS.build(dict(type='ColorJitter', hue=(-1 / 6, -1 / 6), backend='cv2'))
    shifted = jitter({'img': red})['img']
    np.testing.assert_allclose(shifted[0, 0], [255, 0, 255], atol=12)
    assert not np.array_equal(shifted, mmcv.adjust_hue(red, 1 / 6, backend='cv2'))
