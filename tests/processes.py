"""Runs a test's function in new processes, without importing torch again in each."""

import multiprocessing
import os
import socket

import torch

from .runner_startup import cache_runner_startup

# A fork of pytest's own process would inherit its state, in which autograd may refuse to run.
multiprocessing.set_forkserver_preload([__name__, 'fgreg_plugin'])
# MMEngine's import initializes the CUDA driver, which does not survive a fork.
START_METHOD = 'spawn' if torch.cuda.device_count() else 'forkserver'
PROCESS_COUNT = min(torch.cuda.device_count(), 2) or 2


def find_free_port():
    with socket.create_server(('127.0.0.1', 0)) as server:
        return str(server.getsockname()[1])


def _run_rank(rank, environment, function, args):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    with cache_runner_startup():
        function(*args)


def run_distributed(function, *args, process_count=PROCESS_COUNT):
    """Call a module-level `function` in each process, with torchrun's environment variables."""
    environment = dict(os.environ, MASTER_ADDR='127.0.0.1', MASTER_PORT=find_free_port())
    environment['WORLD_SIZE'] = str(process_count)
    torch.multiprocessing.start_processes(
        _run_rank, (environment, function, args), process_count, start_method=START_METHOD
    )
