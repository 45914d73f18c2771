"""ACAD and SPS as MMPretrain heads."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from mmpretrain.models.heads import ClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from ..errors import ConfigError
from ..nn import ACADClassifier, SPSClassifier
from .layer_features import pool_features

CLS_HEAD_OPTIONS = ('loss', 'topk', 'cal_acc', 'init_cfg')
MIN_ATTENTION_WEIGHT = 1e-3
FEATURE_ADVICE = "fgreg_plugin.add_head, or runner_type = 'FGRegRunner', finds the features."


@runtime_checkable
class PredictionHead(Protocol):
    """A head whose predictions are not simply the softmax of `forward`."""

    def prediction_logits(self, feats: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits to predict from, and those of each branch."""


def compute_logits(head: nn.Module, feats: Sequence[Tensor]) -> Tensor:
    """Compute the logits that any head predicts from, which are also attacked and exported."""
    # SPS's `forward` gives the same logits, and does not run the branches a second time.
    method = getattr(type(head), 'prediction_logits', None)
    if method is None or method is SPSMidLevelHead.prediction_logits:
        return head(feats)
    return method(head, feats)[0]


def get_branch_labels(logits: dict[str, Tensor]) -> list[dict[str, int]]:
    """Return, for each image, the label that each branch predicts."""
    labels = torch.stack([branch.argmax(1) for branch in logits.values()], dim=1).tolist()
    return [dict(zip(logits, row)) for row in labels]


class _MethodHead(ClsHead):
    """The shared options and checks. It removes the options of `ClsHead` from `options`."""

    def __init__(self, num_classes: int | None, layout: str, options: dict) -> None:
        super().__init__(**{key: options.pop(key) for key in CLS_HEAD_OPTIONS if key in options})
        if num_classes is None:
            raise ConfigError(
                'Set model.head.num_classes. Only FGRegRunner can take it from the data.'
            )
        if num_classes < 1:
            raise ConfigError(f'num_classes must be positive, got {num_classes}.')
        if layout not in ('NCHW', 'NHWC'):
            raise ConfigError(f"layout must be 'NCHW' or 'NHWC', got {layout!r}.")
        self.num_classes, self.layout = num_classes, layout

    def init_weights(self) -> None:
        super().init_weights()
        for module in self.modules():
            if isinstance(module, ACADClassifier):
                # A ViT's `init_cfg` zeroes every Linear, and two zero layers get no gradient.
                for layer in getattr(module, 'mlp', ()):
                    if layer.weight.abs().max() < MIN_ATTENTION_WEIGHT:
                        layer.reset_parameters()
                module.reset_history()

    def predict(
        self, feats: Sequence[Tensor], data_samples: list[DataSample] | None = None
    ) -> list[DataSample]:
        """Predict, and store each branch's class in `branch_labels` for `BranchAccuracy`."""
        logits, branches = self.prediction_logits(feats)
        samples = self._get_predictions(logits, data_samples)
        for sample, labels in zip(samples, get_branch_labels(branches) if branches else ()):
            sample.set_field(labels, 'branch_labels')
        return samples

    def prediction_logits(self, feats: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        raise NotImplementedError

    def _check_feature(self, feature: Any, channels: int, setting: str) -> Tensor:
        """Return a vector (B, C) or a map (B, C, H, W), or raise and name the wrong setting."""
        if not isinstance(feature, Tensor) or feature.ndim not in (2, 4):
            actual = tuple(feature.shape) if isinstance(feature, Tensor) else type(feature).__name__
            raise ConfigError(
                f'The head needs feature maps or pooled vectors, but the backbone gave {actual}. '
                f"{FEATURE_ADVICE} Or set out_type='featmap' on MMPretrain's ViT."
            )
        shape, is_last = tuple(feature.shape), self.layout == 'NHWC'
        axis, other_axis, other_layout = (-1, 1, 'NCHW') if is_last else (1, -1, 'NHWC')
        if shape[axis] == channels:
            return feature.permute(0, 3, 1, 2) if feature.ndim == 4 and is_last else feature
        problem = f"The head's {setting} is {channels}, but the backbone gave shape {shape}."
        if shape[other_axis] == channels:
            raise ConfigError(f"{problem} Set the head's layout='{other_layout}'.")
        advice = f"Set {setting} to {shape[axis]}, or change the backbone's out_indices."
        if feature.ndim == 2:
            advice += " If a neck pooled a channels-last map (timm's Swin), set neck=None."
        raise ConfigError(f'{problem} {advice}')


@MODELS.register_module()
class ACADClsHead(_MethodHead):
    """Classify the last stage's features with attention-based dropout (ACAD, Eqs. 1-9).

    Training needs `ACADHook`.
    The loss, predictions, attacks and export all call `forward`, which calls `pre_logits`.

    Args:
        num_classes: Number of classes. `FGRegRunner` takes it from the data if it is None.
        in_channels: Channels of the last stage. A feature map is average-pooled.
        layout: 'NCHW', or 'NHWC' for a backbone that gives channels last.
        **kwargs: The options of `ACADClassifier`; and `loss`, `topk`, `cal_acc` and `init_cfg` of
            MMPretrain's `ClsHead`.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        in_channels: int | None = None,
        *,
        layout: str = 'NCHW',
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, layout, kwargs)
        if not isinstance(in_channels, int):
            raise ConfigError(f"ACAD's in_channels must be an integer, got {in_channels!r}.")
        self.in_channels = in_channels
        self.classifier = ACADClassifier(in_channels, self.num_classes, **kwargs)

    @property
    def fc(self) -> nn.Linear:
        return self.classifier.fc

    @property
    def prev_weight(self) -> Tensor:
        """The classifier's weight at the previous optimizer step."""
        return self.classifier.prev_weight

    @property
    def prev_weight_grad(self) -> Tensor:
        """The unscaled, unclipped gradient of that weight at that step."""
        return self.classifier.prev_weight_grad

    def select_features(self, feats: Sequence[Tensor]) -> Tensor:
        last_stage = feats if isinstance(feats, Tensor) else feats[-1]
        return pool_features(self._check_feature(last_stage, self.in_channels, 'in_channels'))

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        """Compute the classifier's input (Eq. 7)."""
        return self.classifier(self.select_features(feats), pre_logits=True)

    def forward(self, feats: Sequence[Tensor]) -> Tensor:
        """Compute the paper's logits (Eq. 8), which at inference are about four times too large."""
        return self.fc(self.pre_logits(feats))

    def calibrated_logits(self, feats: Sequence[Tensor]) -> Tensor:
        return self.classifier.calibrate(self(feats))

    def prediction_logits(self, feats: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the calibrated logits, and no branches."""
        return self.calibrated_logits(feats), {}


@MODELS.register_module()
class SPSMidLevelHead(_MethodHead):
    """Classify from the last two stages, swapping mid-level features in training (SPS, Eqs. 1-3).

    No pooling neck may come in between.
    The loss, predictions, attacks and export all follow a subclass's `forward` and `pre_logits`.

    Args:
        num_classes: Number of classes. `FGRegRunner` takes it from the data if it is None.
        in_channels: Channels of the penultimate and the last stage.
        layout: 'NCHW', or 'NHWC' for a backbone that gives channels last.
        high_loss_weight: Lambda of Eq. 3.
        **kwargs: The options of `SPSClassifier`; and `loss`, `topk`, `cal_acc` and `init_cfg` of
            MMPretrain's `ClsHead`.
    """

    takes_batch_labels = True
    _term_index: int | None = None

    def __init__(
        self,
        num_classes: int | None = None,
        in_channels: Sequence[int] | None = None,
        *,
        layout: str = 'NCHW',
        high_loss_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, layout, kwargs)
        if not isinstance(in_channels, Sequence) or len(in_channels) != 2:
            raise ConfigError(
                f"SPS's in_channels must be (mid, high), got {in_channels!r}. {FEATURE_ADVICE}"
            )
        self.in_channels, self.high_loss_weight = tuple(in_channels), high_loss_weight
        self.classifier = SPSClassifier(in_channels, self.num_classes, **kwargs)

    def select_features(self, feats: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if isinstance(feats, Tensor) or len(feats) < 2:
            raise ConfigError(
                f'SPS needs the last two stages, but got one. {FEATURE_ADVICE} Or set the '
                "backbone's out_indices to its last two, and neck=None."
            )
        mid, high = (
            self._check_feature(stage, channels, f'in_channels[{index}]')
            for index, (stage, channels) in enumerate(zip(feats[-2:], self.in_channels))
        )
        if mid.ndim != 4:
            raise ConfigError(
                'SPS needs a feature map, but the mid stage is pooled. Set neck=None, and on '
                "MMPretrain's backbones gap_before_final_norm=False (ConvNeXt) or "
                "out_type='featmap' (ViT)."
            )
        return mid, pool_features(high)

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        """Concatenate the pooled features of every branch: f^m of each, then f^g (Eq. 3)."""
        return self.classifier.compute_features(*self.select_features(feats))

    def forward(self, feats: Sequence[Tensor]) -> Tensor:
        """Compute the logits of `predict_from`; or, called by `loss`, those of one loss term."""
        features = self.pre_logits(feats)
        if self._term_index is not None:
            return self.classifier.compute_loss_logits(features)[self._term_index]
        return self.classifier.classify_branches(features)[self.classifier.predict_from]

    def _compute_term_logits(self, feats: Sequence[Tensor]) -> Tensor:
        """Compute all terms' logits at once, or pass each through a subclass's `forward`."""
        if type(self).forward is SPSMidLevelHead.forward:
            return self.classifier.compute_loss_logits(self.pre_logits(feats))
        terms = []
        try:
            for index in range(len(self.classifier.mid) * self.classifier.repeats + 1):
                self._term_index = index
                terms.append(self(feats))
        finally:
            self._term_index = None
        return torch.stack(terms)

    def loss(
        self, feats: Sequence[Tensor], data_samples: list[DataSample], **kwargs: Any
    ) -> dict[str, Tensor]:
        """Compute Eq. 3 with the configured loss as l. The labels are not swapped."""
        terms = self._compute_term_logits(feats)
        mid_logits, high_logits = terms[:-1], terms[-1]
        term_count = len(mid_logits)
        mid = self._get_loss(mid_logits.flatten(0, 1), list(data_samples) * term_count, **kwargs)
        high = self._get_loss(high_logits, data_samples, **kwargs)
        mid['loss'] = mid['loss'] * term_count  # Eq. 3 sums over the copies
        high['loss'] = high['loss'] * self.high_loss_weight
        return {
            f'{key}_{name}': value
            for name, values in (('mid', mid), ('high', high))
            for key, value in values.items()
        }

    def prediction_logits(self, feats: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits of `predict_from`, and those of each branch."""
        branches = self.classifier.classify_branches(self.pre_logits(feats))
        if type(self).forward is not SPSMidLevelHead.forward:
            branches[self.classifier.predict_from] = self(feats)
        return branches[self.classifier.predict_from], branches
