import re
import shutil
from pathlib import Path

import mmcv
import numpy as np
import pytest
import torch
from mmpretrain import datasets as upstream
from mmpretrain.registry import DATASETS, MODELS, TRANSFORMS
from PIL import Image

from fgreg_plugin.datasets.benchmarks import base
from fgreg_plugin.errors import DataError, MissingFileError
from fgreg_plugin.training.config_files import read_config

from ..helpers import SHARED_DATA
from .layouts import (
    CAR_IMAGES,
    CAR_NAMES,
    CIFAR_PIXELS,
    LAYOUTS,
    accept_any_cifar,
    get_samples,
    make_images,
    make_mat_file,
    write_files,
)

ANNOTATIONS = SHARED_DATA / 'annotations'
needs_annotations = pytest.mark.skipif(not ANNOTATIONS.is_dir(), reason='needs the real files')
SPLITS = {'Aircraft': ('trainval', 'test'), 'ImageNet1K': ('train', 'val')}
LIST_FILE_TYPES = ['CUBBirds', 'NABirds', 'Aircraft', 'Food', 'MIT67', 'GTOS', 'ImageNet1K']
HUMMER, RAM = 'AM General Hummer SUV 2000', 'Ram C/V Cargo Van Minivan 2012'


def build_dataset(dataset_type, root, split, **options):
    return DATASETS.build(dict(type=dataset_type, data_root=str(root), split=split, **options))


def build_splits(dataset_type, root, **options):
    return [
        build_dataset(dataset_type, root, split, **options)
        for split in SPLITS.get(dataset_type, ('train', 'test'))
    ]


def get_class_names(dataset):
    return [dataset.CLASSES[label] for label in dataset.get_gt_labels()]


def read_annotated_samples(dataset):
    return [(path, label) for path, label, _ in dataset.read_samples()]


@needs_annotations
@pytest.mark.parametrize(
    ('dataset_type', 'source', 'directory', 'counts', 'oracle'),
    [
        ('CUBBirds', 'cub200', 'images', (200, 5994, 5794), upstream.CUB),
        ('NABirds', 'nabirds', 'images', (555, 23929, 24633), None),
        ('Aircraft', 'fgvc_aircraft', 'data/images', (100, 6667, 3333), upstream.FGVCAircraft),
        ('Food', 'food101', 'images', (101, 75750, 25250), upstream.Food101),
        ('MIT67', 'mit67', 'Images', (67, 5360, 1340), None),
    ],
)
def test_real_annotations_give_the_published_counts(
    dataset_type, source, directory, counts, oracle, tmp_path
):
    for path in (ANNOTATIONS / source).rglob('*.txt'):
        write_files(tmp_path, {path.relative_to(ANNOTATIONS / source): path.read_bytes()})
    (tmp_path / directory).mkdir()
    for dataset, count in zip(build_splits(dataset_type, tmp_path, lazy_init=True), counts[1:]):
        samples = read_annotated_samples(dataset)
        assert len(dict(samples)) == len(samples) == count
        assert len(dataset.CLASSES) == counts[0]
        assert {label for _, label in samples} == set(range(counts[0]))
        if oracle:
            expected = oracle(str(tmp_path), dataset.split, lazy_init=True).load_data_list()
            assert samples == [(info['img_path'], info['gt_label']) for info in expected]


@needs_annotations
def test_real_cars_annotations_agree_in_every_format(tmp_path):
    source = ANNOTATIONS / 'stanford_cars'
    for split in ('train', 'test'):
        (tmp_path / f'cars_{split}').mkdir()
    for path in (*source.glob('devkit/*'), *source.glob('*.mat')):
        write_files(tmp_path, {f'devkit/{path.name}': path.read_bytes()})
    expected = [
        get_samples(upstream.StanfordCars(str(tmp_path), split)) for split in ('train', 'test')
    ]
    assert [len(samples) for samples in expected] == [8144, 8041]
    assert len({label for _, label in expected[1]}) == 196
    assert (
        list(map(read_annotated_samples, build_splits('Cars', tmp_path, lazy_init=True)))
        == expected
    )

    (tmp_path / 'devkit' / 'cars_test_annos_withlabels.mat').unlink()
    with pytest.raises(DataError, match='no labels for the test split'):
        build_dataset('Cars', tmp_path, 'test')

    shutil.rmtree(tmp_path / 'devkit')
    for directory in ('kaggle_csv', 'csv_with_header'):
        write_files(
            tmp_path, {path.name: path.read_bytes() for path in (source / directory).iterdir()}
        )
        assert (
            list(map(read_annotated_samples, build_splits('Cars', tmp_path, lazy_init=True)))
            == expected
        )


@needs_annotations
def test_real_gtos_folds_partition_all_directories(tmp_path):
    (tmp_path / 'labels').symlink_to(ANNOTATIONS / 'gtos' / 'labels')
    lines = ''.join((tmp_path / f'labels/{n}list01.txt').read_text() for n in ('train', 'test'))
    class_by_directory = {directory: name for name, directory in re.findall(r'(\S+)/(\S+)', lines)}
    write_files(
        tmp_path, {f'color_imgs/{directory}/view.jpg': '' for directory in class_by_directory}
    )
    for fold, count in ((1, 1320), (5, 1380)):
        train, test = build_splits('GTOS', tmp_path, fold=fold)
        assert (len(train.CLASSES), len(train), len(test)) == (39, count, 1320 + 489 - count)
        samples = get_samples(train) + get_samples(test)
        assert {
            Path(path).parent.name: train.CLASSES[label] for path, label in samples
        } == class_by_directory


@pytest.mark.parametrize(
    ('dataset_type', 'train', 'test'),
    [
        ('NABirds', ['Auk (Adult)', 'Tit'], ['Tit', 'Auk (Adult)']),
        ('Aircraft', ['707-320', 'Cessna 172'], ['F/A-18', 'Cessna 172']),
        ('Food', ['apple_pie', 'waffles'], ['waffles', 'apple_pie']),
        ('MIT67', ['mall', 'bar'], ['mall', 'bar']),
        ('GTOS', ['Painting', 'mud'], ['mud', 'mud']),
    ],
)
def test_each_image_gets_its_class(dataset_type, train, test, tmp_path):
    datasets = build_splits(dataset_type, write_files(tmp_path, LAYOUTS[dataset_type]))
    assert list(map(get_class_names, datasets)) == [train, test]


@pytest.mark.parametrize('dataset_type', LIST_FILE_TYPES)
def test_lists_with_windows_formatting_give_the_same_samples(dataset_type, tmp_path):
    expected = list(
        map(get_samples, build_splits(dataset_type, write_files(tmp_path, LAYOUTS[dataset_type])))
    )
    for path in tmp_path.rglob('*.txt'):
        text = (
            path.read_text() if dataset_type == 'MIT67' else path.read_text().replace(' ', ' \t', 1)
        )
        path.write_bytes(text.replace('/', '\\').replace('\n', ' \r\n\r\n').encode('utf-8-sig'))
    assert list(map(get_samples, build_splits(dataset_type, tmp_path))) == expected


@pytest.mark.parametrize('dataset_type', [*LIST_FILE_TYPES, 'Cars'])
def test_missing_data_and_missing_images_are_reported(dataset_type, tmp_path):
    with pytest.raises(DataError, match=r'has no .*`data_root`.*holds .*https://'):
        build_splits(dataset_type, tmp_path)
    _, test = build_splits(dataset_type, write_files(tmp_path, LAYOUTS[dataset_type]))
    for path, _ in get_samples(test):
        Path(path).unlink()
    first_path = Path(get_samples(test)[0][0])
    name = re.escape(str(first_path.with_name('*') if dataset_type == 'GTOS' else first_path))
    with pytest.raises(MissingFileError, match=rf'\d: the image {name} does not exist'):
        build_splits(dataset_type, tmp_path)


@pytest.mark.parametrize(
    ('dataset_type', 'name', 'text', 'message'),
    [
        ('Aircraft', 'data/images_variant_test.txt', '3 Airbus', r":1: 'Airbus' is not one of"),
        ('Food', 'meta/test.txt', 'waffles/2\nwaffles/2.jpg', r':2: .* is already at .*:1'),
        ('Food', 'meta/test.txt', 'path\nwaffles/2', r':1: expected CLASS/IMAGE'),
        ('Food', 'meta/test.txt', '\n', r'test\.txt is empty'),
        ('Food', 'meta/test.txt', 'waffles/2'.encode('utf-16'), r'test\.txt is not UTF-8'),
        ('MIT67', 'TestImages.txt', 'gym/1.jpg', r":1: 'gym' is not one of the 2"),
        ('GTOS', 'labels/testlist01.txt', 'mud/h_3 1', r':1: class 1 is Painting, not mud'),
        ('GTOS', 'labels/testlist01.txt', 'mud/h_3 0', r':1: class 0 is not in classInd'),
        ('GTOS', 'labels/testlist01.txt', 'mud/h_3', r':1: expected a path, a space and a class'),
        ('ImageNet1K', 'meta/val.txt', '1.JPEG 1000', r':1: expected a label from 0 to 999'),
        ('Cars', 'cars_test_annos_withlabels.mat', '<html>', r'labels\.mat is not a MATLAB file'),
    ],
)
def test_invalid_annotation_is_reported_with_its_location(
    dataset_type, name, text, message, tmp_path
):
    with pytest.raises(DataError, match=message):
        build_splits(dataset_type, write_files(tmp_path, LAYOUTS[dataset_type] | {name: text}))


def test_gtos_accepts_both_list_file_names(tmp_path):
    write_files(tmp_path, LAYOUTS['GTOS'] | {'labels/test2.txt': 'Painting/h_1 1'})
    assert get_class_names(build_dataset('GTOS', tmp_path, 'test', fold=2)) == ['Painting']


ALL_CARS = make_mat_file(
    ('relative_im_path', [f'car_ims/00000{i}.jpg' for i in (1, 2, 3)]),
    ('class', [174, 5, 1]),
    ('test', [1, 0, 1]),
)
CAR_CLASS_PATHS = (f'{RAM.replace("/", "-")}/00001.jpg', f'{HUMMER}/00002.jpg')
CAR_CSV = '00001.jpg,1,2,3,4,174\n00002.jpg,1,2,3,4,1\n'


@pytest.mark.parametrize(
    'files',
    [
        LAYOUTS['Cars'] | {'cars_annos.mat': ALL_CARS},
        {'cars_annos.mat': ALL_CARS, **make_images('car_ims/000001.jpg', 'car_ims/000003.jpg')},
        {
            'anno_test.csv': CAR_CSV,
            **make_images(*(f'cars_test/cars_test/{n}' for n in CAR_NAMES[1])),
        },
        {
            'anno_test.csv': CAR_CSV,
            **make_images(*(f'car_data/car_data/test/{p}' for p in CAR_CLASS_PATHS)),
        },
        make_images('test/.ipynb_checkpoints/1.jpg', *(f'test/{path}' for path in CAR_CLASS_PATHS)),
        {'anno_test.csv': 'Cars\n"Class";;Image\n174.0;;00001.jpg\n;\n1;;00002.jpg', **CAR_IMAGES},
    ],
)
def test_each_cars_layout_gives_the_same_classes(files, tmp_path):
    cars = build_dataset('Cars', write_files(tmp_path, files), 'test')
    samples = sorted(get_samples(cars), key=lambda sample: Path(sample[0]).name)
    assert [cars.CLASSES[label] for _, label in samples] == [RAM, HUMMER]


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'devkit/cars_test_annos.mat': make_mat_file(CAR_NAMES)}, 'annos.mat lists no classes'),
        ({'cars_annos.mat': ALL_CARS}, 'no labels for the test split'),
        ({'anno_test.csv': '00001.jpg,1,2,3,4'}, 'no labels for the test split'),
        ({'anno_test.csv': CAR_CSV + '00003.jpg,1,2,3,4'}, r'csv:3: expected an integer class id'),
        ({'anno_test.csv': '0,00001.jpg,1,2,3,4,5'}, r'csv:1: expected the columns image, x1'),
        ({'anno_test.csv': '00001.jpg,1,2,3,4,0'}, r'csv:1: expected a class id from 1 to 196'),
        (
            {'anno_test.csv': '9.jpg,1,2,3,4,2', **make_images(f'cars_test/{HUMMER}/9.jpg')},
            r'csv:1: class 2 disagrees with the path',
        ),
    ],
)
def test_cars_rejects_missing_or_invalid_labels(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        build_dataset('Cars', write_files(tmp_path, CAR_IMAGES | files), 'test')


def test_imagenet_directories_match_mmpretrain_and_must_be_complete(tmp_path):
    write_files(tmp_path, {f'val/n{number:08}/1.JPEG': '' for number in range(1000)})
    expected = get_samples(upstream.ImageNet(str(tmp_path), 'val'))
    (tmp_path / 'val' / '.ipynb_checkpoints').mkdir()
    assert get_samples(build_dataset('ImageNet1K', tmp_path, 'val')) == expected
    shutil.rmtree(tmp_path / 'val' / 'n00000007')
    with pytest.raises(DataError, match='has 999 class directories in val/'):
        build_dataset('ImageNet1K', tmp_path, 'val')


@pytest.mark.parametrize(('rows', 'height'), [(20, 10), (0, 30)])
def test_remove_banner_crops_the_bottom_rows(rows, height):
    image = np.arange(30 * 4).reshape(30, 4)
    result = TRANSFORMS.build(dict(type='RemoveBanner', rows=rows))({'img': image})
    assert np.array_equal(result['img'], image[:height])


def test_cifar_model_input_is_rgb_from_the_dataset_and_from_a_file(tmp_path, monkeypatch):
    accept_any_cifar(monkeypatch)
    write_files(tmp_path, LAYOUTS['CIFAR100BGR'])
    cfg = read_config('plain_r18_cifar100')
    options = {'data_root': tmp_path / 'cifar-100-python', 'download': False}
    dataset = DATASETS.build(cfg.test_dataloader.dataset | options)
    assert (len(dataset.CLASSES), dataset.get_gt_labels().tolist()) == (100, [3, 7])
    Image.fromarray(CIFAR_PIXELS[0].transpose(1, 2, 0)).save(tmp_path / 'first.png')
    from_file = dataset.pipeline({'img': mmcv.imread(tmp_path / 'first.png')})
    preprocessor = MODELS.build(dict(cfg.data_preprocessor, type='ClsDataPreprocessor'))
    for item in (dataset[0], from_file):
        normalized = preprocessor({'inputs': item['inputs'][None]})['inputs'][0]
        pixels = (normalized * preprocessor.std + preprocessor.mean).round()
        assert torch.equal(pixels, torch.tensor(CIFAR_PIXELS[0]).float())


@pytest.mark.parametrize(('download', 'cause'), [(False, 'download=False'), (True, 'offline')])
def test_missing_cifar_error_names_the_cause(download, cause, tmp_path, monkeypatch):
    def raise_offline_error(*args, **kwargs):
        raise OSError('offline')

    monkeypatch.setattr(
        'mmpretrain.datasets.cifar.download_and_extract_archive', raise_offline_error
    )
    with pytest.raises(DataError, match=f'cifar-10-batches-py/.*{cause}.*toronto.*`data_root`'):
        build_dataset('CIFAR10BGR', tmp_path, 'test', download=download)


def test_many_missing_images_give_the_first_few_and_the_count(tmp_path):
    text = ''.join(f'waffles/{index}\n' for index in range(50_001, 1, -1))
    write_files(tmp_path, LAYOUTS['Food'] | {'meta/test.txt': text})
    with pytest.raises(MissingFileError, match=r'(?s)49,999 of 50,000.*test.txt:1: ') as caught:
        build_dataset('Food', tmp_path, 'test')
    assert len(str(caught.value).splitlines()) < 10


def test_missing_gtos_directories_are_counted(tmp_path):
    text = ''.join(f'mud/h_{index} 2\n' for index in range(3, 103))
    write_files(tmp_path, LAYOUTS['GTOS'] | {'labels/testlist01.txt': text})
    with pytest.raises(MissingFileError, match=r'(?s)\(99 of .*testlist01.txt:2: .*and 94 more'):
        build_dataset('GTOS', tmp_path, 'test')


def test_class_names_match_across_unicode_forms(tmp_path):
    train_paths = 'cafe\u0301/1.jpg', 'caf\xe9/2.jpg', 'cafe/3.jpg'
    files = {'TrainImages.txt': '\n'.join(train_paths), 'TestImages.txt': 'caf\xe9/4.jpg'}
    files |= make_images(*(f'Images/{path}' for path in (*train_paths, 'caf\xe9/4.jpg')))
    train, test = build_splits('MIT67', write_files(tmp_path, files))
    assert train.CLASSES == ('cafe', 'caf\xe9')
    assert (train.get_gt_labels().tolist(), test.get_gt_labels().tolist()) == ([1, 1, 0], [1])


def test_skipped_benchmark_images_are_logged(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(base, 'print_log', lambda message, _: messages.append(message))
    write_files(tmp_path, LAYOUTS['GTOS'] | make_images('color_imgs/h_3/.old/c.jpg'))
    assert len(build_dataset('GTOS', tmp_path, 'test')) == 2
    assert len(messages) == 1 and 'h_3/.old' in messages[0]
