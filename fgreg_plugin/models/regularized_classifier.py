"""The classifier that carries the dropout baselines."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.models import ClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from ..errors import ConfigError
from ..nn.dropouts import attach
from ..nn.dropouts.units import RDrop
from .layer_features import LayerFeatureClassifier


@MODELS.register_module()
class RegularisedClassifier(LayerFeatureClassifier):
    """MMPretrain's `ImageClassifier`, with regularizers attached to its modules by path.

    Args:
        regularisers: Entries such as `dict(type='Dropout', before='head.fc', rate=0.5)`.
        **kwargs: The arguments of `ImageClassifier` and `LayerFeatureClassifier`.
    """

    takes_batch_labels = True

    def __init__(self, regularisers: Sequence[dict] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        entries = [regularisers] if isinstance(regularisers, dict) else regularisers
        self.regularisers: Any = attach(self, entries)
        self._r_drops = [module for module in self.regularisers if isinstance(module, RDrop)]
        if self._r_drops and getattr(type(self.head), 'loss', None) is not ClsHead.loss:
            head_type = type(self.head).__name__
            raise ConfigError(f'RDrop needs one set of logits: {head_type} has a loss of its own.')

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        losses = (self._compute_r_drop if self._r_drops else super().loss)(inputs, data_samples)
        for regularizer in self.regularisers:
            if (penalty := regularizer.penalty(self.parameters())) is not None:
                losses['loss_penalty'] = losses.get('loss_penalty', 0) + penalty
        return losses

    def _compute_r_drop(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        features = self.extract_feat(inputs)
        first = self.head(features)
        if not all(r_drop.path.startswith('head') for r_drop in self._r_drops):
            features = self.extract_feat(inputs)
        second = self.head(features)
        losses = self.head._get_loss(first, data_samples)
        losses['loss'] = (losses['loss'] + self.head._get_loss(second, data_samples)['loss']) / 2
        return losses | {'loss_r_drop': self._r_drops[0].disagreement(first, second)}
