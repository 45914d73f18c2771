"""Times every feature through each interface, on a small and a large job, beside its peer."""

import argparse
import contextlib
import gc
import importlib
import math
import os
import tempfile
import time
from pathlib import Path

from ..train_runs import run_in_subprocess
from .job import JOBS, Job
from .ways import FEATURES

# Start-up has a row of its own, so the other rows leave out what they would import later.
LATE_IMPORTS = ('matplotlib.figure', 'onnxruntime', 'onnxscript', 'scipy.stats')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--features', nargs='+', choices=FEATURES, default=list(FEATURES))
    parser.add_argument('--jobs', nargs='+', choices=JOBS, default=list(JOBS))
    parser.add_argument('--repeats', type=int, default=3, help='the fastest one is reported')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/benchmark/features'))
    parser.add_argument('--cpu-time', action='store_true', help='for a machine that is busy')


def _time_way(feature: str, way: str, job: Job, cpu_time: bool) -> float:
    clock = (lambda: sum(os.times()[:4])) if cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, 'w') as nowhere:
        os.chdir(folder)
        os.environ['FGREG_CACHE_DIR'] = folder
        with contextlib.redirect_stdout(nowhere):
            gc.collect()  # or a full collection of the imported objects falls on a random way
            start = clock()
            FEATURES[feature][way](job)
            return clock() - start


def run(args: argparse.Namespace) -> None:
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    for name in args.jobs:
        job = Job(args.work_dir.resolve() / name, **JOBS[name])
        run_in_subprocess(job.prepare)
        for feature in args.features:
            seconds = dict.fromkeys(FEATURES[feature], math.inf)
            for way in [*seconds] * args.repeats:  # interleaved, as a shared machine's speed drifts
                elapsed = run_in_subprocess(_time_way, feature, way, job, args.cpu_time)
                seconds[way] = min(seconds[way], elapsed)
            times = ', '.join(f'{way} {value:.2f} s' for way, value in seconds.items())
            print(f'{name} {feature}: {times}', flush=True)
