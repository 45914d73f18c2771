"""The small benchmarks whose images are held in memory: CIFAR and scikit-learn's digits."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import CIFAR10, CIFAR100, BaseDataset
from mmpretrain.registry import DATASETS

from ...errors import DataError
from ..common import check_split

DIGITS_TEST_COUNT = 500
DIGITS_MAX_VALUE = 16


@DATASETS.register_module()
class CIFAR10BGR(CIFAR10):
    """MMPretrain's CIFAR-10 in BGR order, like a decoded file, for use with `to_rgb=True`.

    MMPretrain's class returns RGB and needs `to_rgb=False`. A model that is trained that way gets
    red and blue swapped when it later predicts on image files.
    """

    def __init__(self, data_root: str, split: str = 'train', **kwargs: Any) -> None:
        root = Path(data_root).expanduser()
        root = root.parent if root.name == self.base_folder else root
        super().__init__(str(root), check_split(split), **kwargs)

    def load_data_list(self) -> list[dict]:
        try:
            samples = super().load_data_list()
        except (OSError, RuntimeError) as error:
            problem = f'the download failed: {error}' if self.download else 'download=False'
            names = ', '.join(name for name, _ in self.train_list + self.test_list)
            raise DataError(
                f'{self.data_root} lacks {self.base_folder}/ with undamaged {names} ({problem}). '
                f'Unpack {self.url} and set `data_root` to it.'
            ) from error
        return [item | {'img': np.ascontiguousarray(item['img'][..., ::-1])} for item in samples]


@DATASETS.register_module()
class CIFAR100BGR(CIFAR10BGR, CIFAR100):
    """MMPretrain's CIFAR-100 in BGR order."""


@cache  # a run builds four datasets, and parsing the file takes longer than the rest of each
def _load_digits() -> Any:
    from sklearn.datasets import load_digits  # slow to import, and only the demo needs it

    return load_digits()


@DATASETS.register_module()
class Digits(BaseDataset):
    """The 1,797 8x8 digits (Alpaydin and Kaynak, UCI) in scikit-learn. The last 500 are test."""

    def __init__(self, split: str = 'train', **kwargs: Any) -> None:
        self.split = check_split(split)
        super().__init__(ann_file='', classes=[str(digit) for digit in range(10)], **kwargs)

    def load_data_list(self) -> list[dict]:
        digits = _load_digits()
        images = np.round(digits.images * 255 / DIGITS_MAX_VALUE).astype(np.uint8)
        items = [{'img': x, 'gt_label': int(label)} for x, label in zip(images, digits.target)]
        return items[:-DIGITS_TEST_COUNT] if self.split == 'train' else items[-DIGITS_TEST_COUNT:]
