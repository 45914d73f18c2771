"""Small models to attack: published robust ones, and ones trained here on Fashion-MNIST."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms import Normalize

from fgreg_plugin.attacks.pgd import run_madry_pgd, run_n_fgsm
from fgreg_plugin.datasets.fashion_mnist import read_idx
from fgreg_plugin.models import CompactResNet
from fgreg_plugin.nn import ACADClassifier
from fgreg_plugin.nn.gradient_capture import GradientCapture

WIDTHS = (8, 16, 32, 128)
BATCH_SIZE = 64
TRAINING_IMAGES = 55_000
CIFAR_MEAN, CIFAR_STD = np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
# For each NAME.safetensors, the .npz file of its `images` and `labels`, and its radius.
PUBLISHED_MODELS = {
    'mnist_wong': ('mnist_first_1000.npz', 0.3),
    'mnist_cnn_a_adv': ('mnist_200.npz', 0.3),
    'cifar_cnn_a_adv': ('cifar_200.npz', 2 / 255),
}


def build_cnn(channels: int = 1, side: int = 28) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def build_lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 64), nn.SiLU(), nn.Linear(64, 10)),
    )


def build_mlp() -> nn.Module:
    hidden_layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(256, 10))


class SmallResNet(nn.Module):
    def __init__(self, head_class: type = nn.Linear) -> None:
        super().__init__()
        self.backbone = CompactResNet(1, WIDTHS, depths=(1,) * len(WIDTHS))
        self.head = head_class(WIDTHS[-1], 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images)[-1].mean((2, 3)))


class Recipe(NamedTuple):
    """`eps` is the radius of the evaluation, and `attack` perturbs each training batch."""

    build: Callable[[], nn.Module]
    epochs: int
    eps: float
    attack: Callable | None = None


RECIPES = {
    'plain': Recipe(SmallResNet, 4, 0.02),
    'acad': Recipe(partial(SmallResNet, ACADClassifier), 4, 0.022),
    'nfgsm': Recipe(SmallResNet, 4, 0.225, partial(run_n_fgsm, eps=0.1, noise=2)),
    'nfgsm_cnn': Recipe(build_cnn, 1, 0.2, partial(run_n_fgsm, eps=0.2, noise=1)),
    'nfgsm_lenet': Recipe(build_lenet, 1, 0.1, partial(run_n_fgsm, eps=0.1, noise=2)),
    'pgd_mlp': Recipe(build_mlp, 2, 0.1, partial(run_madry_pgd, eps=0.1, steps=4, step_size=0.5)),
    'acad_1_epoch': Recipe(partial(SmallResNet, ACADClassifier), 1, 0.035),
}


def read_split(root: Path, prefix: str) -> tuple[Tensor, Tensor]:
    images = torch.tensor(read_idx(root / f'{prefix}-images-idx3-ubyte.gz', 3))
    labels = torch.tensor(read_idx(root / f'{prefix}-labels-idx1-ubyte.gz', 1))
    return images[:, None] / 255, labels.long()


def _train_model(model: nn.Module, recipe: Recipe, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    if isinstance(model, SmallResNet) and isinstance(model.head, ACADClassifier):
        GradientCapture(model.head, optimizer)
    order = torch.cat([torch.randperm(TRAINING_IMAGES) for _ in range(recipe.epochs)])
    batches = order.split(BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        x, y = images[batch], labels[batch]
        loss = F.cross_entropy(model(recipe.attack(model, x, y) if recipe.attack else x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def load_trained(name: str, root: Path, cache_dir: Path) -> tuple[nn.Module, Tensor, Tensor, float]:
    """Return a recipe's model, which is trained on first use, the test data and the radius."""
    torch.manual_seed(0)
    recipe, path = RECIPES[name], cache_dir / f'{name}.pt'
    model = recipe.build()
    if not path.exists():
        _train_model(model, recipe, *read_split(root, 'train'))
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, map_location='cpu'))
    return model, *read_split(root, 't10k'), recipe.eps


def load_published(name: str, root: Path) -> tuple[nn.Module, Tensor, Tensor, float]:
    """Return a published model, its images and labels, and its radius."""
    data_file, eps = PUBLISHED_MODELS[name]
    data = np.load(root / data_file)
    images = torch.tensor(data['images']) / 255
    model = build_cnn(*images.shape[1:3])
    model.load_state_dict(load_file(root / f'{name}.safetensors'))
    if name.startswith('cifar'):
        model = nn.Sequential(Normalize(CIFAR_MEAN.tolist(), CIFAR_STD.tolist()), model)
    return model, images, torch.tensor(data['labels']).long(), eps
