"""Registered metrics on clean images, and the evaluation of explanations."""

from .accuracy_metrics import BranchAccuracy, CrossEntropyMetric
from .error_analysis import ErrorAnalysis
from .explanations.erasure import EraseSalient

__all__ = ['BranchAccuracy', 'CrossEntropyMetric', 'EraseSalient', 'ErrorAnalysis']
