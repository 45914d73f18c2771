"""The fast path: loops for MMEngine's Runner, which `fast = dict()` in a config selects."""

from .loops import FastTestLoop, FastTrainLoop, FastValLoop
from .selection import select_loop

__all__ = ['FastTestLoop', 'FastTrainLoop', 'FastValLoop', 'select_loop']
