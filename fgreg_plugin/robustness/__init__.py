"""Robustness protocols, gradient masking checks and the `Robustness` metric."""

from .api import Robustness, evaluate_robustness
from .records import RobustnessReport

__all__ = ['Robustness', 'RobustnessReport', 'evaluate_robustness']
