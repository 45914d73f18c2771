"""Registered heads and backbones, and the functions that combine them."""

from .head_config import add_head, complete_head, reset_default_class_count, set_backbone_weights
from .heads import ACADClsHead, PredictionHead, SPSMidLevelHead, compute_logits, get_branch_labels
from .layer_features import LayerFeatureClassifier
from .pixel_model import PixelModel, extract_features
from .regularized_classifier import RegularisedClassifier
from .small_backbones import CompactResNet, SmallConvNet
from .timm_backbones import (
    TimmEncoder,
    TimmFeatures,
    TimmModule,
    load_backbone_weights,
    resolve_timm_config,
)
from .torch_model import create_model, get_export_weights
from .weights import check_pretrained_init, transfer_head_weights

__all__ = [
    'ACADClsHead',
    'CompactResNet',
    'LayerFeatureClassifier',
    'PixelModel',
    'PredictionHead',
    'RegularisedClassifier',
    'SPSMidLevelHead',
    'SmallConvNet',
    'TimmEncoder',
    'TimmFeatures',
    'TimmModule',
    'add_head',
    'check_pretrained_init',
    'complete_head',
    'compute_logits',
    'create_model',
    'extract_features',
    'get_branch_labels',
    'get_export_weights',
    'load_backbone_weights',
    'reset_default_class_count',
    'resolve_timm_config',
    'set_backbone_weights',
    'transfer_head_weights',
]
