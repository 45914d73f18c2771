from unittest.mock import Mock

import torch
from torch import nn

from fgreg_plugin.engine.runtime_info import RuntimeInfoHook
from fgreg_plugin.nn.dropouts import Scheduled


class UnrelatedModule(nn.Module):
    def set_progress(self, value):
        raise AssertionError('RuntimeInfoHook called an unrelated module')


class UserRegularizer(Scheduled):
    def perturb(self, x):
        return x * self.progress


def make_runner(model):
    runner = Mock(model=model, iter=3, max_iters=4, epoch=0)
    runner.optim_wrapper.get_lr.return_value = {'lr': [0.1]}
    return runner


def test_progress_reaches_only_subclasses_of_the_base_class():
    hook, runner = (
        RuntimeInfoHook(),
        make_runner(nn.Sequential(UnrelatedModule(), UserRegularizer())),
    )
    hook.before_train(runner)
    hook.before_train_iter(runner, 3)
    assert runner.model[1](torch.ones(())) == 0.75


def test_before_train_iter_works_without_before_train():
    runner = make_runner(Mock())
    RuntimeInfoHook().before_train_iter(runner, 3)
    runner.message_hub.update_info.assert_called_with('iter', 3)
