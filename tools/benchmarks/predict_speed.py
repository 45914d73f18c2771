"""Times `predict` beside a plain timm loop, by command and in Python, on the same JPEG files."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import timm
import torch

from fgreg_plugin import load
from fgreg_plugin.images.image_files import list_images

# Each script prints its seconds after the imports, by the clock that its first argument names.
TIMM_LOOP = """
import os, sys, time, timm, torch
from PIL import Image
clock_name, directory, device, name, side, weights = sys.argv[1:]
start = getattr(time, clock_name)()
options = {'img_size': int(side)} if name.startswith(('vit', 'swin')) else {}
model = timm.create_model(name, num_classes=100, **options).eval().to(device)
model.load_state_dict(torch.load(weights))
transform = timm.data.create_transform(int(side), interpolation='bicubic')
paths = sorted(entry.path for entry in os.scandir(directory))
for index in range(0, len(paths), 16):
    images = [transform(Image.open(path).convert('RGB')) for path in paths[index : index + 16]]
    with torch.inference_mode():
        model(torch.stack(images).to(device)).softmax(1).max(1).indices.tolist()
print(getattr(time, clock_name)() - start)
"""
PYTHON_CALL = """
import os, sys, time, fgreg_plugin
clock_name, directory, device, checkpoint = sys.argv[1:]
start = getattr(time, clock_name)()
paths = sorted(entry.path for entry in os.scandir(directory))
list(fgreg_plugin.predict(checkpoint, paths, device=device))
print(getattr(time, clock_name)() - start)
"""
COMMAND = 'import sys; from fgreg_launcher import main; sys.exit(main())'
MAX_REPEATED_IMAGES = 1000  # a longer job averages out a shared machine's drift


class ScriptResult(NamedTuple):
    seconds: float  # of the whole process
    output: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help='with a timm backbone')
    parser.add_argument('directory', help='of photographs, which are repeated if there are too few')
    parser.add_argument('--images', type=int, nargs='+', default=[1, 100, 10_000])
    parser.add_argument('--repeats', type=int, default=3, help='the fastest one is reported')
    parser.add_argument('--device', default='cpu')
    parser.add_argument('--cpu-time', action='store_true', help='for a machine that is busy')


def get_children_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def save_peer_weights(checkpoint: str, path: str) -> list[str]:
    """Save a plain state dict of the same backbone, and return the timm loop's last arguments."""
    model = load(checkpoint)
    name, side = model.classifier.backbone.model_name, model.input_shape[-1]
    options = {'img_size': side} if name.startswith(('vit', 'swin')) else {}
    torch.save(timm.create_model(name, num_classes=100, **options).state_dict(), path)
    return [name, str(side), path]


def run(args: argparse.Namespace) -> None:
    clock = get_children_cpu_time if args.cpu_time else time.perf_counter
    clock_name = 'process_time' if args.cpu_time else 'perf_counter'
    photos = [os.path.abspath(path) for path in list_images(args.directory)[0]]

    def run_script(*arguments: str) -> ScriptResult:
        start = clock()
        output = subprocess.check_output([sys.executable, '-c', *arguments], text=True)
        return ScriptResult(clock() - start, output)

    def time_command(images: str) -> float:
        arguments = 'predict', args.checkpoint, images, '--device', args.device
        return run_script(COMMAND, *arguments).seconds

    def print_row(title: str, theirs: float, ours: float) -> None:
        figures = f'timm {theirs:.2f} s, predict {ours:.2f} s, {theirs / ours:.2f} times'
        print(f'{title}: {figures}', flush=True)

    with tempfile.TemporaryDirectory() as root:
        os.environ['FGREG_CACHE_DIR'] = root
        peer_arguments = save_peer_weights(args.checkpoint, f'{root}/timm.pth')
        print(f'The first command, which fills the cache: {time_command(photos[0]):.1f} s')
        for count in args.images:
            os.mkdir(directory := f'{root}/{count}')
            for index, photo in enumerate(islice(cycle(photos), count)):
                os.symlink(photo, f'{directory}/{index:06}{Path(photo).suffix}')
            arguments = clock_name, directory, args.device
            runs = []
            for _ in range(args.repeats if count <= MAX_REPEATED_IMAGES else 1):
                peer = run_script(TIMM_LOOP, *arguments, *peer_arguments)
                command = time_command(directory)
                call = run_script(PYTHON_CALL, *arguments, args.checkpoint)
                runs.append([peer.seconds, command, float(peer.output), float(call.output)])
            fastest = [*map(min, zip(*runs))]
            print_row(f'{count} images, command', *fastest[:2])
            print_row(f'{count} images, Python', *fastest[2:])
