"""Adversarial training, as a hook that changes the classifier's loss."""

from .hook import BEST_FILE, AdversarialHook

__all__ = ['BEST_FILE', 'AdversarialHook']
