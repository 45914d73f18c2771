"""Stanford Cars, from the official MATLAB files, Kaggle's CSV files or class directories."""

import csv
import zlib
from collections.abc import Iterator
from itertools import product, zip_longest
from pathlib import Path
from typing import NamedTuple

from mmpretrain.datasets import StanfordCars
from mmpretrain.registry import DATASETS

from ...errors import DataError
from ..annotation_files import parse_class_id, read_annotation_lines
from .base import Benchmark, BenchmarkSample, find_images

ANNOTATION_DIRECTORIES = ('.', 'devkit', 'car_devkit/devkit')
IMAGE_COLUMNS = ('image_name', 'image', 'fname', 'filename', 'relative_im_path')
CLASS_COLUMNS = ('label', 'class', 'class_id')
HEADERLESS_COLUMNS = ('image', 'x1', 'y1', 'x2', 'y2', 'class')
MAT_HEADER_BYTES, MAT_COMPRESSED = 128, b'\x0f\0\0\0'


class CarAnnotation(NamedTuple):
    image_name: str
    label: int
    is_test: bool  # stored only in cars_annos.mat, which holds both splits
    location: str


@DATASETS.register_module()
class Cars(Benchmark):
    """Stanford Cars (Krause et al., 2013), with the same labels from every mirror's layout."""

    METAINFO = StanfordCars.METAINFO
    layout = (
        'cars_train/, cars_test/, devkit/cars_train_annos.mat and cars_test_annos_withlabels.mat; '
        'or car_ims/ and cars_annos.mat; or class directories under train/ and test/'
    )
    source = 'a mirror, as the official link is dead: https://github.com/pytorch/vision/issues/7545'

    def read_samples(self) -> Iterator[BenchmarkSample]:
        split = self.split
        pairs = product((f'cars_{split}_annos*.mat', f'anno_{split}.csv'), ANNOTATION_DIRECTORIES)
        files = [file for glob, name in pairs for file in sorted((self.root / name).glob(glob))]
        # Mirrors often put cars_annos.mat beside cars_train/, whose images it does not describe.
        if (directory := self.root / 'car_ims').is_dir():
            all_rows = _read_annotations(self.find_path('cars_annos.mat'))
            rows = [row for row in all_rows if row.is_test == (split == 'test')]
        else:
            names = f'cars_{split}', split, f'car_data/{split}', f'car_data/car_data/{split}'
            directory = self.find_path(*names)
            rows = next(filter(None, (list(_read_annotations(file)) for file in files)), [])
        if (directory / directory.name).is_dir():  # as Kaggle's archives unpack
            directory /= directory.name
        images = list(map(Path, find_images(directory)))
        if not rows and all(path.parent == directory for path in images):
            hint = ''.join(f', as {file.name} lists no classes' for file in files)
            raise self.make_layout_error(f'has no labels for the {split} split{hint}')
        if not rows:
            yield from (BenchmarkSample(str(p), self._get_path_label(p), str(p)) for p in images)
        path_by_name = {path.name: path for path in images}
        for name, label, _, location in rows:
            path = path_by_name.get(name, directory / name)
            if path.parent != directory and self._get_path_label(path) != label:
                raise DataError(f'{location}: class {label + 1} disagrees with the path {path}.')
            yield BenchmarkSample(str(path), label, location)

    def _get_path_label(self, path: Path) -> int:
        return self.get_label(path.parent.name, str(path))


def _read_annotations(path: Path) -> Iterator[CarAnnotation]:
    """Yield the rows of a MATLAB or CSV file. A file without labels yields none."""
    records = _read_mat(path) if path.suffix == '.mat' else _read_csv(path)
    for location, record in records.items():
        if (image := next((record[k] for k in IMAGE_COLUMNS if k in record), None)) is None:
            raise DataError(f'{path} has none of the columns {", ".join(IMAGE_COLUMNS)}.')
        if (text := next((record[k] for k in CLASS_COLUMNS if k in record), None)) is None:
            continue
        if (flag := record.get('test', '0').removesuffix('.0')) not in ('0', '1'):
            raise DataError(f'{location}: expected 0 or 1 for test, got {flag!r}.')
        if not 1 <= (class_id := parse_class_id(text.removesuffix('.0'), location)) <= 196:
            raise DataError(f'{location}: expected a class id from 1 to 196, got {class_id}.')
        name = image.replace('\\', '/').rpartition('/')[2]
        yield CarAnnotation(name, class_id - 1, flag == '1', location)


def _read_mat(path: Path) -> dict[str, dict[str, str]]:
    from scipy.io import loadmat  # slow to import

    try:
        # SciPy parses before it verifies the checksum, so corrupt data can crash the process.
        if (content := path.read_bytes()[MAT_HEADER_BYTES:]).startswith(MAT_COMPRESSED):
            zlib.decompress(content[8:])
        rows = loadmat(path, squeeze_me=True)['annotations'].reshape(-1)
        return {
            f'{path}, annotation {number}': {key: str(row[key]) for key in rows.dtype.names}
            for number, row in enumerate(rows, 1)
        }
    except Exception as error:  # SciPy raises many types on corrupt data
        raise DataError(f'{path} is not a MATLAB file of annotations ({error}).') from error


def _read_csv(path: Path) -> dict[str, dict[str, str]]:
    lines = read_annotation_lines(path)
    delimiter = max(',;\t', key=lambda character: sum(line.count(character) for line, _ in lines))
    rows: dict[str, list[str]] = {}
    for line, location in lines:
        # Spreadsheets add empty rows, trailing empty cells, and a title above the table.
        (cells,) = csv.reader([line.rstrip(delimiter)], delimiter=delimiter)
        if len(cells) > (0 if rows else 1):
            rows[location] = [cell.strip() for cell in cells]
    if not rows:
        raise DataError(f'{path} has no columns delimited by commas, semicolons or tabs.')
    first_location, first_row = next(iter(rows.items()))
    if any(cell.lower().endswith('.jpg') for cell in first_row):
        columns = HEADERLESS_COLUMNS[: max(map(len, rows.values()))]
    else:
        columns = tuple(cell.lower().replace(' ', '_') for cell in rows.pop(first_location))
    for location, cells in rows.items():
        if len(cells) > len(columns):
            raise DataError(f'{location}: expected the columns {", ".join(columns)}, got {cells}.')
    return {key: dict(zip_longest(columns, cells, fillvalue='')) for key, cells in rows.items()}
