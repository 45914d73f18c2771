"""Times Grad-CAM against pytorch-grad-cam, from image files to full-size heat maps."""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from statistics import median

import numpy as np
import torch
from mmengine.device import get_device

from fgreg_plugin import load
from fgreg_plugin.datasets import list_images
from fgreg_plugin.explain import Explainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help='a CNN')
    parser.add_argument('directory', help='a directory of images')
    parser.add_argument('--images', type=int, default=96)
    parser.add_argument('--batch-sizes', type=int, nargs='+', default=[1, 8, 32])
    parser.add_argument('--repeats', type=int, default=3)


def run(args: argparse.Namespace) -> None:
    from pytorch_grad_cam import GradCAM

    paths = list_images(args.directory)[0][: args.images]
    model = load(args.checkpoint).to(get_device())
    start = time.perf_counter()
    explainer = Explainer(model, model.preprocess(paths[0])[None])
    print(f'Our set-up: {time.perf_counter() - start:.2f} s, for {explainer.layer}')

    def make_reference(layout: torch.memory_format) -> Callable:
        copy = deepcopy(model).to(memory_format=layout)
        cam = GradCAM(copy, [copy.get_submodule(explainer.layer)])
        return lambda images: cam(images.contiguous(memory_format=layout), targets=None)

    methods: dict[str, Callable] = {
        'ours': lambda images: explainer(images).grad_cam.cpu().numpy(),
        'pytorch-grad-cam': make_reference(torch.contiguous_format),
        'the same, channels last': make_reference(torch.channels_last),
    }
    maps: dict[str, np.ndarray] = {}

    def measure_rate(name: str, files: list[str], batch_size: int) -> float:
        start = time.perf_counter()
        batches = (files[first : first + batch_size] for first in range(0, len(files), batch_size))
        maps[name] = np.concatenate(
            [methods[name](torch.stack(list(map(model.preprocess, batch)))) for batch in batches]
        )
        return len(files) / (time.perf_counter() - start)

    best = dict.fromkeys(methods, 0.0)
    for size in args.batch_sizes:
        for name in methods:
            measure_rate(name, paths[:size], size)  # warm-up
        rounds = [
            {name: measure_rate(name, paths, size) for name in methods} for _ in range(args.repeats)
        ]
        rates = {name: median(result[name] for result in rounds) for name in methods}
        best = {name: max(best[name], rates[name]) for name in methods}
        print(f'Batch {size}:', '; '.join(f'{n} {value:.1f} img/s' for n, value in rates.items()))
    for name in list(methods)[1:]:
        print(
            f'Against {name}, each at its best batch size: {best["ours"] / best[name]:.2f}x. '
            f'The maps, in [0, 1], differ by at most {np.abs(maps["ours"] - maps[name]).max():.1e}.'
        )
