"""The base class of the benchmarks that consist of image files, and their settings' metric."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import METRICS

from ...errors import ConfigError, DataError
from ...images.image_files import NOT_AN_IMAGE, scan_directory
from ..common import check_split, make_missing_error, normalize_name


class BenchmarkSample(NamedTuple):
    path: str
    label: int
    location: str  # the line or record that lists the image, for error messages


def _get_class_key(name: str) -> str:
    """Drop case and punctuation, since a directory cannot be named 'Ram C/V'."""
    return re.sub(r'[\W_]', '', normalize_name(name).casefold())


def find_images(directory: Path) -> list[str]:
    """Return the images under `directory`, if it exists, and log the images that are skipped."""
    reasons = dict(scan_directory(str(directory))) if directory.is_dir() else {}
    if skipped := [path for path, reason in reasons.items() if reason not in (None, NOT_AN_IMAGE)]:
        print_log(f'Skipped {len(skipped):,} in {directory}, such as {skipped[0]!r}.', 'current')
    return [path for path, reason in reasons.items() if not reason]


class Benchmark(BaseDataset):
    """A dataset of image files that reports each invalid annotation before training starts.

    Args:
        data_root: The directory that holds `layout`.
        split: One of `splits`.
        **kwargs: Further arguments of MMPretrain's `BaseDataset`.
    """

    layout: ClassVar[str]
    source: ClassVar[str]
    splits: ClassVar[tuple[str, ...]] = ('train', 'test')

    def __init__(self, data_root: str, split: str = 'train', **kwargs: Any) -> None:
        self.split = check_split(split, self.splits)
        self.root = Path(data_root).expanduser()
        classes = tuple(map(normalize_name, self.read_classes()))
        self._label_by_key = {_get_class_key(name): label for label, name in enumerate(classes)}
        super().__init__(ann_file='', data_root=str(self.root), classes=classes, **kwargs)

    def read_classes(self) -> Sequence[str]:
        """Return the class names in order of label: by default, those of `METAINFO`."""
        return self.METAINFO['classes']

    def read_samples(self) -> Iterable[BenchmarkSample]:
        """Yield the samples of `self.split`."""
        raise NotImplementedError

    def make_layout_error(self, problem: str) -> DataError:
        return DataError(
            f'{self.root} {problem}. Set `data_root` to the directory that holds {self.layout}. '
            f'Get the data from {self.source}'
        )

    def find_path(self, *names: str) -> Path:
        """Return the first of `names`, the alternatives in different mirrors, that exists."""
        for name in names:
            if (self.root / name).exists():
                return self.root / name
        raise self.make_layout_error(f'has no {names[0]}')

    def get_label(self, name: str, location: str) -> int:
        """Return the label of a class name, whatever its case, punctuation and Unicode form."""
        if (label := self._label_by_key.get(_get_class_key(name))) is None:
            raise DataError(f'{location}: {name!r} is not one of the {len(self.CLASSES)} classes.')
        return label

    def load_data_list(self) -> list[dict]:
        samples: dict[str, BenchmarkSample] = {}
        for sample in self.read_samples():
            if (first := samples.setdefault(sample.path, sample)) is not sample:
                raise DataError(f'{sample.location}: {sample.path} is already at {first.location}.')
        if not samples:
            raise self.make_layout_error(f'has no image in the {self.split} split')
        if missing := [(s.location, p) for p, s in samples.items() if not os.path.isfile(p)]:
            raise make_missing_error(missing, len(samples))
        return [{'img_path': path, 'gt_label': label} for path, label, _ in samples.values()]

    def extra_repr(self) -> list[str]:
        return [f'Root of dataset: \t{self.root}']


@METRICS.register_module()
class DataSetting(BaseMetric):
    """Reports the entry `name` of the dataset's `metainfo` as the metric `data/NAME`.

    A setting that affects the results is then logged and saved with them.
    """

    default_prefix = 'data'

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if self.name not in (self.dataset_meta or {}):
            raise ConfigError(f'The data has no {self.name}. Remove the metric DataSetting.')
        self.results += [self.dataset_meta[self.name]] * len(data_samples)

    def compute_metrics(self, results: list) -> dict[str, Any]:
        return {self.name: results[0]}
