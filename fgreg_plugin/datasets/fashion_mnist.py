"""Fashion-MNIST, read from its official IDX files."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import dist
from mmpretrain import datasets
from mmpretrain.registry import DATASETS

from ..errors import DataError
from .common import check_split


def read_idx(path: Path, dimension_count: int) -> np.ndarray:
    """Read an IDX file of bytes, gzipped or not."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
        shape = np.frombuffer(data, '>u4', count=dimension_count, offset=4).tolist()
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimension_count).reshape(shape)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise DataError(f'{path} is damaged ({error}). Delete it and download it again.') from error


@DATASETS.register_module(force=True)
class FashionMNIST(datasets.FashionMNIST):
    """Loads Fashion-MNIST. In MMPretrain's class, `split='test'` silently gives the training set.

    It also reads the official `.gz` files as they are, so the directory may be read-only.
    """

    def __init__(self, data_root: str = '', split: str | None = None, **kwargs: Any) -> None:
        split = split or ('test' if kwargs.get('test_mode') else 'train')
        super().__init__(data_root, check_split(split), **kwargs)

    def _find_archive(self, archive: str) -> Path | None:
        path = Path(self.data_prefix['root'], archive)
        return next((file for file in (path, path.with_suffix('')) if file.is_file()), None)

    def load_data_list(self) -> list[dict]:
        names = [name for name, _ in (self.test_list if self.split == 'test' else self.train_list)]
        problem = 'download=False'
        if self.download and dist.is_main_process() and not all(map(self._find_archive, names)):
            try:
                self._download()
            except (OSError, RuntimeError) as error:
                problem = f'the download failed: {error}'
        dist.barrier()
        image_file, label_file = map(self._find_archive, names)
        if image_file is None or label_file is None:
            raise DataError(
                f'{self.data_prefix["root"]} lacks {" or ".join(names)} ({problem}). Get them '
                'from https://github.com/zalandoresearch/fashion-mnist and set `data_root`.'
            )
        images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
        if len(images) != len(labels):
            raise DataError(
                f'{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels.'
            )
        if labels.max(initial=0) >= len(self.METAINFO['classes']):
            raise DataError(f'{label_file} has the label {labels.max()}; expected 0 to 9.')
        return [
            {'img': image.copy(), 'gt_label': int(label)} for image, label in zip(images, labels)
        ]
