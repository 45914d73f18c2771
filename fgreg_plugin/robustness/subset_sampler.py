"""Seeded subsets of a dataset."""

import random


class SubsetSampler:
    """Selects at most `max_images` of `total` images, and numbers them with sample IDs from 0.

    The selection is random, since data is often sorted by class. If `total` is unknown, it is the
    first images.
    """

    def __init__(self, total: int | None, max_images: int | None, seed: int) -> None:
        self._is_limited, self._seed = max_images is not None, seed
        self.count = min((n for n in (total, max_images) if n is not None), default=None)
        indices = sorted(self._draw_sample(total, max_images or 0))
        self._sample_ids = {index: sample_id for sample_id, index in enumerate(indices)}

    def _draw_sample(self, population: int | None, count: int) -> list[int]:
        if population is None:
            return list(range(count))
        return random.Random(self._seed).sample(range(population), min(count, population))

    def get_sample_id(self, index: int) -> int | None:
        """Return the sample ID of the image at a dataset index, or None if it is not selected."""
        return self._sample_ids.get(index) if self._is_limited else index

    def draw_ids(self, count: int) -> list[int]:
        """Return the sample IDs of `count` selected images, in random order."""
        return self._draw_sample(self.count, count)
