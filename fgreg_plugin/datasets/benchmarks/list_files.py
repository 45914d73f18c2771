"""The benchmarks whose splits are lists of images: CUB, NABirds, Food, MIT67, GTOS and ImageNet."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path, PurePosixPath
from typing import Any

from mmpretrain.datasets import Food101, ImageNet
from mmpretrain.registry import DATASETS

from ...errors import ConfigError, DataError
from ..annotation_files import (
    parse_class_id,
    read_annotation_lines,
    read_class_table,
    read_id_table,
    read_path_list,
)
from ..common import normalize_name
from .base import Benchmark, BenchmarkSample, find_images

CUB_TABLES = ('images.txt', 'image_class_labels.txt', 'train_test_split.txt')


def _read_class_paths(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the class directory, image name and location of each `CLASS/IMAGE` line."""
    for line, location in read_annotation_lines(path):
        if len(parts := line.replace('\\', '/').split('/')) < 2:
            raise DataError(f'{location}: expected CLASS/IMAGE, got {line!r}.')
        yield parts[-2], parts[-1], location


def _list_samples(directory: Path, label: int, location: str) -> list[BenchmarkSample]:
    """List a directory's images. Without any, return `DIRECTORY/*` to be reported as missing."""
    paths = find_images(directory) or [str(directory / '*')]
    return [BenchmarkSample(path, label, location) for path in paths]


@DATASETS.register_module()
class CUBBirds(Benchmark):
    """CUB-200-2011 (Wah et al., 2011), or any data in its layout, with its own `classes.txt`.

    MMPretrain's `CUB` always reports the 200 official classes, whatever the directory holds.
    """

    layout = f'images/, classes.txt, {", ".join(CUB_TABLES)}'
    source = 'https://www.vision.caltech.edu/datasets/cub_200_2011/'

    def read_class_table(self) -> dict[int, str]:
        return read_class_table(self.find_path('classes.txt'))

    def read_classes(self) -> Sequence[str]:
        table = self.read_class_table()
        self._label_by_id = {class_id: label for label, class_id in enumerate(table)}
        return list(table.values())

    def read_samples(self) -> Iterator[BenchmarkSample]:
        directory = self.find_path('images')
        tables = {name: read_id_table(self.find_path(name)) for name in CUB_TABLES}
        for (name, table), (_, other) in permutations(tables.items(), 2):
            if key := next((key for key in other if key not in table), None):
                raise DataError(f'{other[key].location}: id {key} is not in {name}.')
        images, class_ids, train_flags = tables.values()
        for image_id, (path, location) in images.items():
            class_id, flag = class_ids[image_id], train_flags[image_id]
            if flag.value not in ('0', '1'):
                raise DataError(f'{flag.location}: expected 0 or 1 (train), got {flag.value!r}.')
            if (label := self._label_by_id.get(parse_class_id(*class_id))) is None:
                raise DataError(f'{class_id.location}: class {class_id[0]} is not in classes.txt.')
            if (flag.value == '1') == (self.split == 'train'):
                yield BenchmarkSample(str(directory / path.replace('\\', '/')), label, location)


@DATASETS.register_module()
class NABirds(CUBBirds):
    """NABirds (Van Horn et al., 2015). Its `classes.txt` is a taxonomy of 1,011 nodes.

    The classes are the 555 nodes that label an image, in order of id.
    """

    source = 'https://dl.allaboutbirds.org/nabirds'

    def read_class_table(self) -> dict[int, str]:
        nodes = super().read_class_table()
        lines = read_id_table(self.find_path('image_class_labels.txt')).values()
        used_ids = {parse_class_id(*line) for line in lines}
        return {class_id: name for class_id, name in nodes.items() if class_id in used_ids}


@DATASETS.register_module()
class Food(Benchmark):
    """Food-101 (Bossard et al., 2014)."""

    METAINFO = Food101.METAINFO
    layout = 'images/, meta/train.txt, meta/test.txt'
    source = 'https://data.vision.ee.ethz.ch/cvl/datasets_extra/food-101/'

    def read_samples(self) -> Iterator[BenchmarkSample]:
        directory = self.find_path('images')
        for name, image, location in _read_class_paths(self.find_path(f'meta/{self.split}.txt')):
            path = f'{directory}/{name}/{image.removesuffix(".jpg")}.jpg'
            yield BenchmarkSample(path, self.get_label(name, location), location)


@DATASETS.register_module()
class MIT67(Benchmark):
    """The MIT indoor scenes (Quattoni and Torralba, 2009), with classes in order of name."""

    layout = 'Images/, TrainImages.txt, TestImages.txt'
    source = 'https://web.mit.edu/torralba/www/indoor.html'

    def read_classes(self) -> Sequence[str]:
        rows = _read_class_paths(self.find_path('TrainImages.txt'))
        return sorted({normalize_name(name) for name, _, _ in rows})

    def read_samples(self) -> Iterator[BenchmarkSample]:
        directory = self.find_path('Images', 'indoorCVPR_09/Images')
        list_file = self.find_path(f'{self.split.title()}Images.txt')
        for name, image, location in _read_class_paths(list_file):
            label = self.get_label(name, location)
            yield BenchmarkSample(f'{directory}/{name}/{image}', label, location)


@DATASETS.register_module()
class GTOS(Benchmark):
    """Ground Terrain in Outdoor Scenes (Xue et al., 2017). Its lists name directories of views.

    Args:
        fold: Which of the five official train/test partitions to use.
    """

    layout = 'color_imgs/, labels/classInd.txt, labels/trainlist01.txt, labels/testlist01.txt'
    source = 'https://www.ece.rutgers.edu/~kdana/gts/gtos.html'

    def __init__(self, data_root: str, split: str = 'train', fold: int = 1, **kwargs: Any) -> None:
        if fold not in range(1, 6):
            raise ConfigError(f"GTOS's fold must be 1 to 5, got {fold!r}.")
        self.fold = fold
        super().__init__(data_root, split, **kwargs)
        self._metainfo['fold'] = fold

    def read_classes(self) -> Sequence[str]:
        self._class_table = read_class_table(self.find_path('labels/classInd.txt'))
        return list(self._class_table.values())

    def read_samples(self) -> Iterator[BenchmarkSample]:
        directory = self.find_path('color_imgs')
        names = f'labels/{self.split}list0{self.fold}.txt', f'labels/{self.split}{self.fold}.txt'
        for text, class_id, location in read_path_list(self.find_path(*names)):
            if (name := self._class_table.get(class_id)) is None:
                raise DataError(f'{location}: class {class_id} is not in classInd.txt.')
            path, label = PurePosixPath(text), self.get_label(name, location)
            if self.get_label(path.parent.name or name, location) != label:
                raise DataError(f'{location}: class {class_id} is {name}, not {path.parent.name}.')
            yield from _list_samples(directory / path.name, label, location)


@DATASETS.register_module()
class ImageNet1K(Benchmark):
    """ILSVRC 2012 (Russakovsky et al., 2015), in the layouts of MMPretrain's `ImageNet`."""

    METAINFO = ImageNet.METAINFO
    layout = (
        'train/ and val/, each with 1,000 class directories such as n01440764/, or else with a '
        'list of "PATH LABEL" lines in meta/train.txt or meta/val.txt'
    )
    source = 'https://image-net.org/download.php'
    splits = ('train', 'val')

    def read_samples(self) -> Iterator[BenchmarkSample]:
        directory, list_file = self.find_path(self.split), self.root / f'meta/{self.split}.txt'
        if list_file.is_file():
            for path, label, location in read_path_list(list_file):
                if label >= len(self.CLASSES):
                    raise DataError(f'{location}: expected a label from 0 to 999, got {label}.')
                yield BenchmarkSample(f'{directory}/{path}', label, location)
            return
        # A label is its directory's index, so a missing directory would shift the others.
        synsets = sorted(filter(Path.is_dir, directory.glob('n' + '[0-9]' * 8)))
        if len(synsets) != len(self.CLASSES):
            raise self.make_layout_error(f'has {len(synsets):,} class directories in {self.split}/')
        for label, synset in enumerate(synsets):
            yield from _list_samples(synset, label, synset.name)
