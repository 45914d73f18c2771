"""Two nodes on loopback that share no directory, and a Slurm job."""

import datetime
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from fgreg_plugin import Checkpoint, attack_model, evaluate_model

from ..apis.helpers import create_images, read_names, train_tiny
from ..helpers import ROOT
from ..processes import find_free_port, run_distributed


class DelayHook(Hook):
    def before_test_iter(self, runner, **_):
        # The default group now times out before the second node finishes its images.
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
        time.sleep(4 * runner.rank)


def run_node(directories):
    os.chdir(directories[int(os.environ['RANK'])])
    os.environ['LOCAL_RANK'] = '0'
    HOOKS.register_module(module=DelayHook)
    shared = dict(launcher='pytorch', device='cpu')
    options = {'train_dataloader.batch_size': 4}
    train_tiny('data', 'run', options, **shared)
    trained = train_tiny('data', 'run', options, resume=True, epochs=2, **shared)
    attacked = attack_model('run/model.pth', eps=0.001, checks=False, **shared)
    delay = {'custom_hooks': [dict(type='DelayHook')]}
    tested = evaluate_model('run/model.pth', cfg_options=delay, **shared)
    results = [trained.metrics, tested.accuracy, tested.num_images, attacked.report.robust_accuracy]
    Path('results.json').write_text(json.dumps(results))


def test_nodes_without_a_shared_disk_train_resume_attack_and_test(tmp_path):
    nodes = [tmp_path / 'first', tmp_path / 'second']
    for node in nodes:
        create_images(node / 'data', seed=0)
    run_distributed(run_node, nodes, process_count=2)
    first, second = (json.loads((node / 'results.json').read_text()) for node in nodes)
    assert (
        first == second and first[0]['accuracy/top1'] == pytest.approx(first[1]) and first[2] == 6
    )
    checkpoint = Checkpoint(nodes[0] / 'run' / 'model.pth')
    assert (checkpoint.meta['epoch'], checkpoint.meta['iter']) == (2, 6)
    assert (nodes[0] / 'run' / 'epoch_1.pth').is_file() and not [*nodes[1].glob('run/*.pth')]
    assert read_names(nodes[1] / 'run', 'val') == read_names(nodes[0] / 'run', 'val')
    alone = attack_model(checkpoint, eps=0.001, checks=False, output_directory=tmp_path / 'alone')
    assert alone.report.robust_accuracy == first[3]


def test_a_requeued_slurm_job_resumes_after_sigterm(tmp_path):
    """Stand-ins for `srun` and `scontrol` start the job's one node on this machine."""
    config = train_tiny(create_images(tmp_path / 'data', seed=0), tmp_path / 'source').work_dir
    scripts = {'srun': 'while [[ $1 == --* ]]; do shift; done; exec "$@"', 'scontrol': 'echo $3'}
    for name, body in scripts.items():
        (tmp_path / name).write_text(f'#!/usr/bin/env bash\n{body}\n')
        (tmp_path / name).chmod(0o755)
    env = os.environ | {'PATH': f'{tmp_path}:{os.environ["PATH"]}', 'PYTHONPATH': str(ROOT)}
    env |= dict(PYTHON=sys.executable, GPUS='1', SLURM_STEP_NODELIST='127.0.0.1', SLURM_NODEID='0')
    run = tmp_path / 'run'
    command = [ROOT / 'tools/slurm_train.sh', 'queue', 'job', config / 'config.py', run, '--epochs']

    job = subprocess.Popen([*command, '9999'], env=env | {'PORT': find_free_port()})
    while job.poll() is None and not (run / 'last_checkpoint').exists():
        time.sleep(0.05)
    job.send_signal(signal.SIGTERM)
    assert job.wait(60) != 0 and not [*run.glob('.*.partial')]
    saved = max(run.glob('epoch_*.pth'), key=os.path.getmtime)
    epoch, content = torch.load(saved)['meta']['epoch'], saved.read_bytes()
    requeued = env | {'PORT': find_free_port(), 'SLURM_RESTART_COUNT': '1'}
    subprocess.run([*command, str(epoch + 1)], env=requeued, check=True, timeout=600)
    assert Checkpoint(run / 'model.pth').meta['epoch'] == epoch + 1
    assert saved.read_bytes() == content and not [*run.glob('before_*')]
