import torch
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.runner import set_random_seed
from mmpretrain.registry import HOOKS


@HOOKS.register_module()
class SeedEachStepHook(Hook):
    """Gives the upstream and the fast loop the same dropout masks, swaps and mixing."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        set_random_seed(runner.iter)


@HOOKS.register_module()
class RecordIndicesHook(Hook):
    """Saves the indices of each step's images, and this process's last weights."""

    def __init__(self):
        self.indices = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.indices.append([sample.sample_idx for sample in data_batch['data_samples']])

    def after_train(self, runner):
        weights = [weight.detach().cpu() for weight in runner.model.parameters()]
        torch.save((self.indices, weights), f'{runner.work_dir}/rank{dist.get_rank()}.pt')
