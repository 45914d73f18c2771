"""Fits a head on the cached features of a frozen backbone, with cross-validation."""

from .loop import FrozenBackboneLoop, ValidationModelHook, is_frozen_fit

__all__ = ['FrozenBackboneLoop', 'ValidationModelHook', 'is_frozen_fit']
