"""Retries a computation with smaller batches when the device runs out of memory."""

import sys
from collections.abc import Callable

import torch


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or 'out of memory' in str(error)  # as on MPS


def retry_with_smaller_batches[T](
    function: Callable[[], T], batch_size: int, set_batch_size: Callable[[int], None]
) -> T:
    """Return `function()`. After each out-of-memory error, halve `batch_size` and call it again."""
    while True:
        try:
            return function()
        except RuntimeError as error:
            if batch_size <= 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback keeps the failed call's tensors allocated.
        set_batch_size(batch_size := batch_size // 2)


class BatchSplitter:
    """Splits batches into chunks that fit the device's memory, and keeps the size that fits.

    Args:
        log: Receives a message whenever the chunk size is lowered.
    """

    def __init__(self, log: Callable[[str], None] | None = None) -> None:
        self._log, self._chunk_size = log, sys.maxsize

    def _set_chunk_size(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        if self._log:
            self._log(f'Out of memory; retrying with batch_size={chunk_size}.')

    def map_chunks[T](self, function: Callable[[slice], T], row_count: int) -> list[T]:
        """Return the results of `function` on consecutive slices that cover `row_count` rows."""
        results, start = list[T](), 0

        def run_chunk() -> T:
            return function(slice(start, min(start + self._chunk_size, row_count)))

        while start < row_count:
            chunk_size = min(self._chunk_size, row_count - start)
            results.append(retry_with_smaller_batches(run_chunk, chunk_size, self._set_chunk_size))
            start += self._chunk_size
        return results
