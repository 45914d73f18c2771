"""The methods in plain torch. This package does not import MMPretrain."""

from .acad import ACADClassifier
from .base import TrainingAwareModule, set_progress
from .sps import SPSClassifier, partial_swap

__all__ = ['ACADClassifier', 'SPSClassifier', 'TrainingAwareModule', 'partial_swap', 'set_progress']
