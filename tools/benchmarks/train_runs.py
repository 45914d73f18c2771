"""One timed training run of each kind: a Runner, or a plain timm loop."""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import timm.data
import timm.optim
import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS, MODELS
from PIL import Image
from timm.data.transforms import ToNumpy
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from fgreg_plugin.patches.amp import has_fast_bf16
from fgreg_plugin.training.experiment import build_runner

TORCHVISION_EQUIVALENTS: dict[str, Callable] = {
    'Resize': lambda step: transforms.Resize(step['scale'][::-1]),
    'RandomCrop': lambda step: transforms.RandomCrop(step['crop_size'], step.get('padding')),
    'RandomResizedCrop': lambda step: transforms.RandomResizedCrop(step['scale']),
    'RandomFlip': lambda step: transforms.RandomHorizontalFlip(step['prob']),
}


class Timing(NamedTuple):
    epoch: float  # the fastest after the first, in seconds
    startup: float  # building, caching, compiling, and what else the first epoch took more
    memory_mb: float  # the accelerator's peak, or else that of the main process
    images: int
    flops: float  # of one image's step, as three forward passes
    accuracy: float | None = None  # of the last validation


class EpochTimer(Hook):
    priority = 'HIGHEST'

    def __init__(self) -> None:
        self._timestamps = [time.perf_counter()]

    def record_timestamp(self) -> None:
        torch.get_device_module(get_device()).synchronize()
        self._timestamps.append(time.perf_counter())

    def after_train_epoch(self, runner: Any) -> None:
        self.record_timestamp()

    def get_timing(self, images: int, model: nn.Module, example: torch.Tensor) -> Timing:
        first, *later = np.diff(self._timestamps)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if get_device() == 'cuda':
            memory = torch.cuda.max_memory_allocated()
        model.eval()
        with FlopCounterMode(display=False) as counter:
            model(example.float().to(get_device()))
        flops = 3 * counter.get_total_flops()
        return Timing(min(later), first - min(later), memory / 1e6, images, flops)


def time_runner(cfg: Config) -> Timing:
    timer = EpochTimer()
    with tempfile.TemporaryDirectory() as directory:
        cfg.work_dir = os.environ['FGREG_CACHE_DIR'] = directory  # so that start-up fills the cache
        runner = build_runner(cfg)
        runner.register_hook(timer)
        runner.train()
    dataset = runner.train_dataloader.dataset
    example = runner.model.data_preprocessor({'inputs': dataset[0]['inputs'][None]})['inputs']
    history = runner.message_hub.log_scalars.get('val/accuracy/top1')
    timing = timer.get_timing(len(dataset), runner.model, example)
    return timing._replace(accuracy=history.current() if history else None)


class _PillowImages(torch.utils.data.Dataset):
    transform: Callable

    def __init__(self, dataset: Any) -> None:
        self._infos = [dataset.get_data_info(index) for index in range(len(dataset))]

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, index: int) -> tuple:
        info = self._infos[index]
        if 'img' in info:
            return self.transform(Image.fromarray(info['img'])), info['gt_label']
        return self.transform(Image.open(info['img_path']).convert('RGB')), info['gt_label']


class _PlainClassifier(nn.Module):
    def __init__(self, backbone: nn.Module, channels: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.fc = backbone, nn.Linear(channels, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.fc(self.backbone(images)[-1].mean((2, 3)))


def time_timm_loop(cfg: Config) -> Timing:
    """Time the backbone and a linear head in a loop of timm parts."""
    init_default_scope('mmpretrain')
    timer, device, settings = EpochTimer(), torch.device(get_device()), cfg.train_dataloader
    torch.backends.cudnn.benchmark = True
    multiprocessing.set_start_method('fork', force=True)  # as the Runner does
    dataset = DATASETS.build(settings.dataset)
    example, images = dataset[0]['inputs'][None], _PillowImages(dataset)
    loader = timm.data.create_loader(
        images,
        example.shape[1:],
        settings.batch_size,
        is_training=True,
        mean=[0.5] * example.shape[1],
        std=[0.25] * example.shape[1],
        num_workers=settings.num_workers,
        pin_memory=device.type != 'cpu',
        device=device,
    )
    steps = [step for step in settings.dataset.pipeline if step['type'] in TORCHVISION_EQUIVALENTS]
    images.transform = transforms.Compose(
        [*(TORCHVISION_EQUIVALENTS[step['type']](step) for step in steps), ToNumpy()]
    )
    channels = int(np.ravel(cfg.model.head.in_channels)[-1])
    model = _PlainClassifier(MODELS.build(cfg.model.backbone), channels, len(dataset.CLASSES))
    model.to(device, memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, 'momentum', lr=1e-3, weight_decay=1e-4)
    bf16 = has_fast_bf16()
    for _ in range(cfg.train_cfg.max_epochs):
        for inputs, labels in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                logits = model(inputs.contiguous(memory_format=torch.channels_last))
                loss = nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        timer.record_timestamp()
    return timer.get_timing(len(loader) * settings.batch_size, model, example)


def measure_matmul_flops() -> float:
    """Return the FLOP/s of a large matrix product, in the training precision."""
    size = 2048 if get_device() == 'cpu' else 8192
    dtype = torch.bfloat16 if has_fast_bf16() else torch.float32
    matrix, times = torch.randn(size, size, dtype=dtype, device=get_device()), []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def run_in_subprocess(function: Callable, *args: Any) -> Any:
    """Call `function` in a new process, with its own peak memory and no warmed-up kernels."""
    # With this variable, looking for a GPU does not initialize CUDA, which a fork would break.
    can_fork = get_device() == 'cpu' or os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK') == '1'
    context = multiprocessing.get_context('fork' if can_fork else 'spawn')
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()
