"""Faster forms of ART's classifier and PGD, without side effects on the user's model."""

from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from ..optimization.frozen_model import Forward, FrozenModel, backpropagate
from .ball import PIXELS, InputSpace
from .losses import compute_margins
from .search import AttackBatch


class _FunctionModule(nn.Module):
    """Hides the weights from ART, which would move them and change their mode."""

    def __init__(self, function: Forward) -> None:
        super().__init__()
        self.forward = function


class FastClassifier(PyTorchClassifier):
    """Computes `PyTorchClassifier`'s values, up to rounding, with fewer passes.

    It differentiates only with respect to the input, computes per-image class gradients in one
    pass, and caches recent predictions, which JSMA and Square request repeatedly.
    """

    def __init__(
        self,
        model: FrozenModel,
        shape: tuple[int, ...],
        space: InputSpace = PIXELS,
        bf16: bool = False,
        returns_probabilities: bool = False,
    ) -> None:
        def forward(values: Tensor) -> Tensor:
            images = values.to(model.device, torch.float32)
            images = images if space == PIXELS else space.to_pixels(images)
            logits = (model.forward_bf16 if bf16 else model.optimized)(images).cpu()
            return logits.softmax(1) if returns_probabilities else logits

        super().__init__(
            _FunctionModule(forward),
            loss=nn.CrossEntropyLoss(),
            input_shape=shape,
            nb_classes=model.num_classes,
            clip_values=space.clip_values,
            preprocessing=None,
            device_type='cpu',
        )
        self._batch_size, self._cache_capacity = model.batch_size, 0
        self._cache: OrderedDict[int, np.ndarray] = OrderedDict()

    def cache_outputs(self, x: np.ndarray, outputs: np.ndarray) -> None:
        self._cache.update(zip((hash(image.tobytes()) for image in x), outputs))

    @torch.no_grad()
    def predict(self, x: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        keys = [hash(image.tobytes()) for image in x]
        uncached_rows = [row for row, key in enumerate(keys) if key not in self._cache]
        for start in range(0, len(uncached_rows), self._batch_size):
            rows = uncached_rows[start : start + self._batch_size]
            outputs = self.model(torch.from_numpy(x[rows])).numpy()
            self._cache.update(zip((keys[row] for row in rows), outputs))
        for key in keys:
            self._cache.move_to_end(key)
        result = np.array([self._cache[key] for key in keys], np.float32)
        self._cache_capacity = max(self._cache_capacity, 4 * len(keys))
        while len(self._cache) > self._cache_capacity:
            self._cache.popitem(last=False)
        return result.reshape(len(x), self.nb_classes)

    def _compute_gradient(self, x: Any, classes: Tensor, loss: Any) -> Tensor:
        batches = zip(torch.as_tensor(x).split(self._batch_size), classes.split(self._batch_size))
        passes = [backpropagate(self.model, x, partial(loss, target=y)) for x, y in batches]
        self.last_logits, _, gradient = map(torch.cat, zip(*passes))
        return gradient.contiguous()

    def loss_gradient(self, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        # ART takes the batch mean. The factor matters: it decides which gradients underflow.
        def compute_loss(logits: Tensor, target: Tensor) -> Tensor:
            return F.cross_entropy(logits, target, reduction='none') / self._batch_size

        gradient = self._compute_gradient(x, torch.as_tensor(y).argmax(1), compute_loss)
        return gradient if isinstance(x, Tensor) else gradient.numpy()

    def class_gradient(self, x: np.ndarray, label: Any = None, **kwargs: Any) -> np.ndarray:
        if label is None:
            return super().class_gradient(x, **kwargs)
        classes = torch.as_tensor(label).long().expand(len(x))
        gradient = self._compute_gradient(
            x, classes, lambda z, target: z.gather(1, target[:, None])
        )
        return gradient.numpy()[:, None]


class UniformStarts:
    """The random starts that upstream ART draws for image 0, 1, ... after `np.random.seed(seed)`.

    Skipping the draws of other images makes each start independent of batches and processes.
    """

    def __init__(self, seed: int) -> None:
        self._seed, self._random, self._next_id = seed, np.random.RandomState(seed), 0

    def draw_noise(self, batch: AttackBatch, eps: float) -> Tensor:
        shape, draws = batch.images.shape[1:], []
        for sample_id in batch.sample_ids.tolist():
            if sample_id < self._next_id:  # the batch is retried after running out of memory
                self._random, self._next_id = np.random.RandomState(self._seed), 0
            for _ in range(sample_id - self._next_id):
                self._random.random_sample(shape)
            draws.append(self._random.uniform(-eps, eps, shape).astype(np.float32))
            self._next_id = sample_id + 1
        return torch.from_numpy(np.stack(draws))


class EarlyStoppingPGD(ProjectedGradientDescentPyTorch):
    """ART's PGD, which stops on an image misclassified at two successive steps by a rising margin.

    Args:
        noise: Each image's random start, instead of a draw from numpy's global generator.
        can_stop: Which images may stop early. A misclassified one could still become correct.
    """

    def __init__(
        self, estimator: Any, noise: Tensor, can_stop: Tensor, batch_size: int, **options: Any
    ) -> None:
        options |= {'num_random_init': 1, 'batch_size': batch_size, 'verbose': False}
        super().__init__(estimator, **options)
        self._noise, self._can_stop = noise.split(batch_size), can_stop.split(batch_size)

    def _compute_pytorch(self, x: Tensor, x_init: Tensor, y: Tensor, *arguments: Any) -> Tensor:
        _, eps, step_size, is_first_step, _ = arguments
        if is_first_step:
            x = (x + self._noise[self._batch_id]).clamp(*self.estimator.clip_values.tolist())
            self._rows, self._margins = torch.arange(len(x)), x.new_zeros(len(x))
        if not len(rows := self._rows):
            return x
        stepped = super()._compute_pytorch(
            x[rows], x_init[rows], y[rows], None, eps, step_size, False, None
        )
        logits = self.estimator.last_logits
        margins = compute_margins(logits, y[rows].argmax(1)).amax(1)
        stops = self._can_stop[self._batch_id][rows] & (self._margins > 0)
        stops &= margins > self._margins
        self.estimator.cache_outputs(x[rows[stops]].numpy(), logits[stops].numpy())
        self._rows, self._margins = rows[~stops], margins[~stops]
        return x.index_copy(0, self._rows, stepped[~stops])
