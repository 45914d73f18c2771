"""ACAD and SPS on a timm backbone, for a plain torch training loop."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.models import GlobalAveragePooling, LinearClsHead
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError
from ..nn import ACADClassifier, SPSClassifier, set_progress
from .heads import ACADClsHead, SPSMidLevelHead
from .layer_features import pool_features
from .timm_backbones import TimmFeatures

METHODS = ('plain', 'acad', 'sps', 'acad+sps')
SETTINGS_KEY = 'model_settings'  # in exported weights: JSON, as bytes
EQUIVALENT_HEADS = (LinearClsHead, ACADClsHead, SPSMidLevelHead)
# timm's arguments that the weights' shapes already show, or that leave the function unchanged.
UNRECORDED_PREFIXES = ('cache_dir', 'checkpoint_path', 'features_only', 'img_size', 'in_chans')


def _get_settings(backbone: TimmFeatures, head: nn.Module) -> dict[str, Any]:
    """Return the settings that change the model's function, but no key or shape of its weights."""
    timm_model, stage_count = backbone.timm_model, 1
    settings = {
        name: value
        for name, value in backbone.timm_arguments.items()
        if not (name.startswith((*UNRECORDED_PREFIXES, 'pretrained')) or 'drop' in name)
    }
    for module in head.modules():
        if isinstance(module, ACADClassifier):
            settings['gain'] = module.gain
        elif isinstance(module, SPSClassifier):
            settings['predict_from'], stage_count = module.predict_from, 2
            settings['normalize_mid'] = module.normalize_mid
    settings['out_indices'] = timm_model.feature_info.module_name()[-stage_count:]
    settings['model_name'] = timm_model.pretrained_cfg.get('architecture')
    return json.loads(json.dumps(settings, default=str))


def get_export_weights(classifier: Any) -> dict[str, Tensor]:
    """Return an MMPretrain classifier's state dict, with the settings that `TorchModel` checks."""
    weights = classifier.state_dict()
    if isinstance(getattr(classifier, 'backbone', None), TimmFeatures):
        settings = _get_settings(classifier.backbone, classifier.head)
        for name in ('neck', 'head'):  # a subclass can have the same keys as its base class
            cls = type(getattr(classifier, name, None))
            if cls not in (type(None), GlobalAveragePooling, *EQUIVALENT_HEADS):
                settings[name] = cls.__name__
        settings |= getattr(classifier, 'feature_layers', {})
        weights[SETTINGS_KEY] = torch.tensor([*json.dumps(settings).encode()], dtype=torch.uint8)
    return weights


class TorchModel(nn.Module):
    """A backbone and a head, with the state-dict keys of the equivalent MMPretrain classifier."""

    def __init__(self, backbone: TimmFeatures, classifier: Any, high_loss_weight: float) -> None:
        super().__init__()
        self.backbone, self.high_loss_weight = backbone, high_loss_weight
        name = 'fc' if isinstance(classifier, nn.Linear) else 'classifier'
        self.head = nn.ModuleDict({name: classifier})
        self.pretrained_cfg = backbone.timm_model.pretrained_cfg  # for timm's data utilities

    @property
    def classifier(self) -> Any:
        return next(iter(self.head.values()))

    def set_progress(self, fraction: float, epoch: int = 0) -> None:
        """Pass the completed fraction of training to SPS and to attached regularizers."""
        set_progress(self, fraction, epoch)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if (encoded := state_dict.pop(prefix + SETTINGS_KEY, None)) is not None:
            saved = json.loads(bytes(encoded.tolist()))
            actual = _get_settings(self.backbone, self.head)
            for name in saved | actual:
                if saved.get(name) != actual.get(name):
                    raise CheckpointError(
                        f'The weights need {name}={saved.get(name)!r}, but this model has '
                        f"{actual.get(name)!r}. Pass the config's options to create_model, or "
                        'open the checkpoint with fgreg_plugin.load.'
                    )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(
        self,
        images: Tensor,
        labels: Tensor | None = None,
        criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    ) -> Tensor:
        """Return the calibrated logits of normalized images or, with `labels`, the loss."""
        classifier = self.classifier
        *mid_maps, last_map = self.backbone(images)
        features = pool_features(last_map)
        if not isinstance(classifier, SPSClassifier):
            is_acad = isinstance(classifier, ACADClassifier)
            logits = (classifier.compute_calibrated_logits if is_acad else classifier)(features)
            return logits if labels is None else criterion(logits, labels)
        if labels is not None:  # Eq. 3
            features = classifier.compute_features(mid_maps[0], features)
            terms = classifier.compute_loss_logits(features)
            mid_logits, high_logits = terms[:-1], terms[-1]
            mid_loss = criterion(mid_logits.flatten(0, 1), torch.cat([labels] * len(mid_logits)))
            high_loss = criterion(high_logits, labels)
            return len(mid_logits) * mid_loss + self.high_loss_weight * high_loss
        if self.training and torch.is_grad_enabled():
            raise UsageError(
                'SPS has a loss for each branch and swap, which one set of logits cannot give. '
                'Train with loss = model(images, labels), or call model.eval() to predict.'
            )
        return classifier(mid_maps[0], features)


def create_model(
    model_name: str,
    method: str = 'acad',
    *,
    num_classes: int,
    pretrained: bool = False,
    in_chans: int = 3,
    acad: dict | None = None,
    sps: dict | None = None,
    **kwargs: Any,
) -> TorchModel:
    """Create a timm backbone with ACAD, SPS, both, or a linear classifier.

    Args:
        model_name: A timm name, such as 'resnet50'.
        method: One of `METHODS`.
        num_classes: Number of classes.
        pretrained: Whether the backbone starts from timm's weights.
        in_chans: Channels of the image.
        acad: Options of `ACADClassifier`.
        sps: Options of `SPSClassifier`, and `high_loss_weight`.
        **kwargs: Further arguments of `timm.create_model`.
    """
    if method not in METHODS:
        raise UsageError(f'method must be one of {", ".join(METHODS)}, got {method!r}.')
    if num_classes < 1:
        raise UsageError(f'num_classes must be positive, got {num_classes}.')
    for name, options in (('acad', acad), ('sps', sps)):
        if options and name not in method:
            raise UsageError(f'The {name} options have no effect with method={method!r}.')
    stages = (-2, -1) if 'sps' in method else (-1,)
    backbone = TimmFeatures(model_name, pretrained, stages, in_chans, **kwargs)
    if pretrained:
        backbone.load_pretrained()
    channels = backbone.timm_model.feature_info.channels()
    acad, sps = dict(acad or {}), dict(sps or {})
    high_loss_weight = sps.pop('high_loss_weight', 1.0)
    classifier: nn.Module
    if 'sps' in method:
        high = acad if 'acad' in method else None
        classifier = SPSClassifier(channels, num_classes, acad=high, **sps)
    elif method == 'acad':
        classifier = ACADClassifier(channels[-1], num_classes, **acad)
    else:
        classifier = nn.Linear(channels[-1], num_classes)
    return TorchModel(backbone, classifier, high_loss_weight)
