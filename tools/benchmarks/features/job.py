"""The inputs: made-up photographs, and a model with random weights. Nothing is downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config

from fgreg_plugin import load, predict
from fgreg_plugin.training.config_files import CONFIG_DIR
from fgreg_plugin.training.experiment import build_runner

# `scale` multiplies the photographs, the steps in a log and the runs of a comparison.
JOBS: dict[str, dict[str, Any]] = {
    'small': dict(backbone='resnet10t', width=512, classes=10, side=96, scale=1),
    'large': dict(backbone='mobilenetv3_small_100', width=576, classes=1000, side=448, scale=10),
}
PHOTOS, LOGGED_STEPS, BATCH_SIZE = 12, 2000, 6
USUAL_SIZE, CAMERA_SIZE = (500, 375), (4000, 3000)  # every tenth of a large job is from a camera


@dataclass(frozen=True)
class Job:
    folder: Path
    backbone: str
    width: int
    classes: int
    side: int
    scale: int

    @property
    def photos(self) -> list[str]:
        return [f'{self.folder}/photos/{number:03}.jpg' for number in range(PHOTOS * self.scale)]

    @property
    def checkpoint(self) -> str:
        return f'{self.folder}/model.pth'

    @property
    def config(self) -> str:
        return f'{self.folder}/config.py'

    def prepare(self) -> None:
        if (self.folder / 'ready').exists():
            return
        self._write_photos()
        self._write_labels([number % self.classes for number in range(len(self.photos))])
        self._write_model()
        # The model's own answers, since a misclassified image is not attacked.
        self._write_labels([each.labels[0] for each in predict(load(self.checkpoint), self.photos)])
        self._write_log()
        (self.folder / 'ready').touch()

    def _write_photos(self) -> None:
        (self.folder / 'photos').mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(0)
        grain = random.integers(0, 16, (*CAMERA_SIZE[::-1], 3), np.uint8)
        for number, path in enumerate(self.photos):
            width, height = CAMERA_SIZE if self.scale > 1 and number % 10 == 9 else USUAL_SIZE
            width -= number  # photographs are often cropped
            shapes = cv2.resize(random.integers(0, 240, (9, 12, 3), np.uint8), (width, height))
            cv2.imwrite(path, shapes + grain[:height, :width])

    def _write_labels(self, labels: list) -> None:
        lines = (f'{Path(path).name} {label}\n' for path, label in zip(self.photos, labels))
        (self.folder / 'labels.txt').write_text(''.join(lines))

    def _loader(self, crop: str) -> dict:
        pipeline = [
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=(self.side * 8 // 7,) * 2),
            dict(type=crop, crop_size=self.side),
            dict(type='PackInputs'),
        ]
        dataset = dict(
            type='CustomDataset',
            data_root=str(self.folder),
            ann_file='labels.txt',
            data_prefix='photos',
            classes=[str(label) for label in range(self.classes)],
            pipeline=pipeline,
        )
        return dict(
            batch_size=BATCH_SIZE,
            sampler=dict(type='DefaultSampler', shuffle=crop == 'RandomCrop'),
            collate_fn=dict(type='default_collate'),
            dataset=dataset,
        )

    def _write_model(self) -> None:
        cfg = Config.fromfile(CONFIG_DIR / '_base_' / 'runtime.py')
        cfg.update(
            model=dict(
                type='ImageClassifier',
                backbone=dict(type='TimmFeatures', model_name=self.backbone, pretrained=False),
                neck=dict(type='GlobalAveragePooling'),
                head=dict(type='LinearClsHead', in_channels=self.width, num_classes=self.classes),
            ),
            data_preprocessor=dict(mean=[128] * 3, std=[64] * 3, to_rgb=True),
            train_dataloader=self._loader('RandomCrop'),
            test_dataloader=self._loader('CenterCrop'),
            test_evaluator=[dict(type='Accuracy')],
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9)),
            train_cfg=dict(by_epoch=True, max_epochs=2),
            val_cfg=None,
            log_level='ERROR',
        )
        cfg.dump(self.config)
        cfg.work_dir = str(self.folder)
        runner = build_runner(cfg)
        runner.model.init_weights()
        for module in runner.model.modules():
            module.momentum = None  # so that one batch sets batch norm's statistics
        with torch.no_grad():
            batch = runner.model.data_preprocessor(next(iter(runner.test_dataloader)))
            runner.model(batch['inputs'])
        runner.save_checkpoint(cfg.work_dir, 'model.pth', save_optimizer=False)

    def _write_log(self) -> None:
        path = self.folder / 'logs' / 'run' / 'vis_data' / 'scalars.json'
        path.parent.mkdir(parents=True, exist_ok=True)
        losses = np.random.default_rng(0).random(LOGGED_STEPS * self.scale)
        records = (dict(loss=loss, iter=step, step=step) for step, loss in enumerate(losses, 1))
        path.write_text(''.join(json.dumps(record) + '\n' for record in records))
