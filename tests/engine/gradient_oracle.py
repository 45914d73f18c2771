"""A hook that computes dL/dW analytically and compares it with what ACADHook captured."""

import torch
import torch.nn.functional as F
from mmengine import dist
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

from fgreg_plugin.nn import ACADClassifier


@HOOKS.register_module()
class GradientOracle(Hook):
    """For mean cross-entropy, dL/dW = (softmax - one-hot)^T input / B."""

    def __init__(self, tolerance=1e-4, accumulation=1):
        self.tolerance, self.accumulation = tolerance, accumulation
        self.checked_count = self.skipped_count = 0

    def before_train(self, runner):
        (self.acad,) = (m for m in runner.model.modules() if isinstance(m, ACADClassifier))
        self.acad.fc.register_forward_hook(self.record_call)
        self.expected = self.acad.prev_weight.clone(), self.acad.prev_weight_grad.clone()
        self.initial_history, self.gradient = self.expected, 0

    def record_call(self, fc, inputs, logits):
        self.last_call = inputs[0].detach().double(), logits.detach().double()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.weight = self.acad.fc.weight.detach().clone()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        inputs, logits = self.last_call
        labels = torch.cat([sample.gt_label for sample in data_batch['data_samples']])
        error = logits.softmax(1) - F.one_hot(labels.to(logits.device), logits.shape[1])
        self.gradient += error.T @ inputs / len(inputs) / self.accumulation
        if (runner.iter + 1) % self.accumulation == 0:
            dist.all_reduce(self.gradient, 'mean')
            if torch.equal(self.weight, self.acad.fc.weight):  # an overflow
                self.skipped_count += 1
            else:
                self.expected = self.weight, self.gradient.float()
                self.checked_count += 1
            self.gradient = 0
        weight, gradient = self.expected
        assert torch.equal(self.acad.prev_weight, weight)
        assert (self.acad.prev_weight_grad - gradient).norm() <= self.tolerance * gradient.norm()
