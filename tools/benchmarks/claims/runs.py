"""Defines the compared methods and recipes, and executes one run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.nn.sps import MidBranch
from fgreg_plugin.training.config_files import CONFIG_DIR

from .training import Split, measure_accuracies, train_classifier

ACAD_METHODS = ('plain', 'original', 'unrescaled', 'r_drop', 'acad')
SPS_NOISE = {'mbaseline': 'none', 'sps': 'swap'}
FEATURE_WIDTH = 512


class Recipe(NamedTuple):
    """The settings of a dataset's runs."""

    training: dict[str, Any]  # the options of `train_classifier`
    widths: tuple[int, ...] = ()  # of `SmallConvNet`; none for cached stages
    eps: float | None = None  # the L-inf radius of the attacks, if any
    attacked_count: int = 0


# The optimizers are the papers', except for `mid_lr`. Every method fits its training set.
ACAD_SGD = dict(batch_size=64, lr=0.02, momentum=0.9, weight_decay=5e-4)
SPS_SGD = dict(batch_size=16, lr=0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)
RECIPES = {
    'fmnist': Recipe(dict(ACAD_SGD, epochs=40), (8, 16), eps=0.03, attacked_count=100),
    'digits': Recipe(dict(ACAD_SGD, epochs=40), (16, 32), eps=0.1, attacked_count=200),
    'photographs': Recipe(dict(SPS_SGD, epochs=60, mid_lr=0.05)),
}


class _MaxPooledConvolution(torch.autograd.Function):
    """A 1x1 convolution and global max pooling, whose gradient reads only the maximal positions."""

    @staticmethod
    def forward(context: Any, feature_map: Tensor, weight: Tensor) -> Tensor:
        positions = feature_map.permute(0, 2, 3, 1).contiguous()
        maxima, indices = F.adaptive_max_pool2d(
            F.linear(positions, weight).permute(0, 3, 1, 2), 1, return_indices=True
        )
        offsets = torch.arange(len(positions))[:, None] * feature_map[0, 0].numel()
        context.save_for_backward(positions.flatten(0, 2), indices.flatten(1) + offsets)
        return maxima.flatten(1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        positions, indices = context.saved_tensors
        return None, F.embedding_bag(
            indices.T, positions, mode='sum', per_sample_weights=gradient.T
        )


class CachedMidBranch(MidBranch):
    """`MidBranch` for a map that needs no gradient, at under half of the cost."""

    def compute_features(self, feature_map: Tensor) -> Tensor:
        maxima = _MaxPooledConvolution.apply(feature_map, self.conv.weight.flatten(1))
        return (maxima + self.conv.bias).relu()


def build_classifier(method: str, train: Split, widths: Sequence[int]) -> Any:
    """Build a small network for grayscale images, or only a head for cached stages."""
    inputs, class_count = train.inputs, int(train.labels.max()) + 1
    backbone: Any = nn.Identity()
    if isinstance(inputs, Tensor):
        options = dict(image_size=inputs.shape[-1], widths=widths, features=FEATURE_WIDTH)
        backbone = dict(type='SmallConvNet', **options)
    head_type = 'ACADClsHead' if method == 'acad' else 'LinearClsHead'
    head: dict[str, Any] = dict(type=head_type, in_channels=FEATURE_WIDTH)
    regularizers = []
    if method in SPS_NOISE:
        channels = [stage.shape[1] for stage in inputs]
        head = dict(
            type='SPSMidLevelHead', in_channels=channels, noise=SPS_NOISE[method], release_at=1
        )
    elif method not in ('plain', 'acad'):
        regularizers = Config.fromfile(CONFIG_DIR / 'baselines' / f'{method}.py').model.regularisers
    model = MODELS.build(
        dict(
            type='RegularisedClassifier',
            data_preprocessor=dict(mean=[0.0], std=[255.0]),
            backbone=backbone,
            head=dict(head, num_classes=class_count),
            regularisers=regularizers,
        )
    )
    model.head.init_weights()
    if method in SPS_NOISE:
        model.head.classifier.mid[0].__class__ = CachedMidBranch
    return model


def execute_run(
    method: str, seed: int, recipe: Recipe, train: Split, test: Split
) -> dict[str, Any]:
    """Train one model. Return its curve, and its accuracies on clean and on attacked images."""
    if method not in SPS_NOISE and not isinstance(train.inputs, Tensor):  # skip the mid maps
        train, test = (Split(split.inputs[-1:], split.labels) for split in (train, test))
    torch.manual_seed(seed)
    model = build_classifier(method, train, recipe.widths)
    curve = train_classifier(model, train, test, **recipe.training)
    result = {'curve': curve, 'training_accuracy': measure_accuracies(model, train)}
    if recipe.eps is None:
        return result
    images, labels = test.select_samples(slice(recipe.attacked_count))
    report = evaluate_robustness(model, images, labels, eps=recipe.eps, protocol='paper')
    figures = {figure.name: figure.accuracy for figure in report.figures}
    figures |= {'rho_adv': report.rho_adv.mean, 'masking_flags': len(report.flagged)}
    result |= {f'robustness/{name}': value for name, value in figures.items()}
    return result | {'is_trusted': report.trusted}
