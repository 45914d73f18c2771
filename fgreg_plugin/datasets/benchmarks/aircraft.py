"""FGVC-Aircraft, and the transform that removes its copyright banner."""

from collections.abc import Iterator
from typing import Any

from mmcv.transforms import BaseTransform
from mmpretrain.datasets import FGVCAircraft
from mmpretrain.registry import DATASETS, TRANSFORMS

from ...errors import ConfigError, DataError
from ..annotation_files import read_id_table
from .base import Benchmark, BenchmarkSample


@TRANSFORMS.register_module()
class RemoveBanner(BaseTransform):
    """Crops the copyright banner from the bottom of an FGVC-Aircraft image.

    Args:
        rows: The banner's height in pixels. 0 keeps it.
    """

    is_deterministic = True

    def __init__(self, rows: int = 20) -> None:
        if not isinstance(rows, int) or rows < 0:
            raise ConfigError(f"RemoveBanner's rows must be a non-negative integer, got {rows!r}.")
        self.rows = rows

    def transform(self, results: dict) -> dict:
        height = len(results['img']) - self.rows
        if height < 1:
            name = results.get('img_path', 'An image')
            raise DataError(f'{name} is not taller than the banner of {self.rows} rows.')
        results['img'] = results['img'][:height]
        results['img_shape'] = results['img'].shape[:2]
        return results

    def __repr__(self) -> str:
        return f'RemoveBanner(rows={self.rows})'


@DATASETS.register_module()
class Aircraft(Benchmark):
    """The 100 variants of FGVC-Aircraft (Maji et al., 2013). The papers train on 'trainval'.

    Its `metainfo`, which checkpoints store, records how many rows the pipeline removes.
    """

    METAINFO = FGVCAircraft.METAINFO
    layout = 'data/images/, data/images_variant_trainval.txt, data/images_variant_test.txt'
    source = 'https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/'
    splits = ('trainval', 'train', 'val', 'test')

    def __init__(self, data_root: str, split: str = 'trainval', **kwargs: Any) -> None:
        super().__init__(data_root, split, **kwargs)
        rows = [step.rows for step in self.pipeline.transforms if isinstance(step, RemoveBanner)]
        self._metainfo['banner_rows_removed'] = sum(rows)

    def read_samples(self) -> Iterator[BenchmarkSample]:
        name = f'images_variant_{self.split}.txt'
        table = read_id_table(self.find_path(f'data/{name}', name))
        directory = self.find_path('data/images', 'images')
        for image_id, (variant, location) in table.items():
            path = f'{directory}/{image_id.removesuffix(".jpg").zfill(7)}.jpg'
            yield BenchmarkSample(path, self.get_label(variant, location), location)
