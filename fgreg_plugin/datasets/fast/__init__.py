"""The fast path's data: images decoded once, and augmented a batch at a time."""

from .loader import Batch, BatchLoader, fit_workers_to_shared_memory

__all__ = ['Batch', 'BatchLoader', 'fit_workers_to_shared_memory']
