"""Patches to MMEngine, MMCV and MMPretrain. docs/host.md lists them."""

from . import library_import

# isort: split
from . import amp, checkpoint_loading, checkpoint_saving, configs, model_zoo

__all__ = [
    'amp',
    'checkpoint_loading',
    'checkpoint_saving',
    'configs',
    'library_import',
    'model_zoo',
]
