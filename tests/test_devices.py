"""Runs the commands on `simdevice`, under CUDA's rules and under Apple's."""

import sys

import pytest
import torch

from .helpers import run


@pytest.mark.skipif(torch.cuda.is_available(), reason='the other tests run on the real device')
@pytest.mark.parametrize('rules', ['cuda', 'mps'])
def test_commands_run_on_simulated_device(rules, tmp_path, monkeypatch):
    monkeypatch.setenv('SIM_KIND', rules)
    run(sys.executable, '-m', 'tests.simdevice_commands', tmp_path)
    # Apple's memory is shared with the host, where a second copy of the images would be wasted.
    logs = ''.join(path.read_text() for path in tmp_path.glob('run/*/*.log'))
    assert ('and on sim' in logs) == (rules == 'cuda')
