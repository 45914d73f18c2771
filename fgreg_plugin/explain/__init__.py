"""Explanations of plain torch modules, as tensors. This package does not import MMPretrain."""

from .explainer import Explainer, Explanation
from .regions import Regions, TopEvidence

__all__ = ['Explainer', 'Explanation', 'Regions', 'TopEvidence']
