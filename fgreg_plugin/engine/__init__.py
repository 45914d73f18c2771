"""The runner, hooks and loops."""

from . import diagnostics, fine_tuning, runtime_info  # noqa: F401  (they register types)
from .acad_hook import ACADHook
from .adversarial import AdversarialHook
from .runner import FGRegRunner

__all__ = ['ACADHook', 'AdversarialHook', 'FGRegRunner']
