"""Minimal copies of the benchmarks: two training and two test images, in the official layout."""

import io
import pickle

import numpy as np
from mmpretrain.datasets import CIFAR10, CIFAR100
from PIL import Image
from scipy.io import savemat

_buffer = io.BytesIO()
Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)).save(
    _buffer, 'JPEG'
)
JPEG = _buffer.getvalue()
CIFAR_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)


def make_mat_file(*columns):
    """Return the bytes of a MATLAB file like Stanford's, from (field, values) pairs."""
    rows = list(zip(*(values for _, values in columns)))
    buffer = io.BytesIO()
    table = np.array(rows, [(field, object) for field, _ in columns])
    savemat(buffer, {'annotations': table}, do_compression=True)
    return buffer.getvalue()


def make_images(*paths):
    return dict.fromkeys(paths, JPEG)


CAR_NAMES = ('fname', ['00001.jpg', '00002.jpg'])
CAR_IMAGES = make_images(
    *(f'cars_{split}/0000{i}.jpg' for split in ('train', 'test') for i in (1, 2))
)
BIRDS = {
    'images.txt': 'a-1 x/1.jpg\nb-2 x/2.jpg\nc-3 x/3.jpg\nd-4 x/4.jpg\n',
    'image_class_labels.txt': 'a-1 10\nb-2 9\nc-3 9\nd-4 10\n',
    'train_test_split.txt': 'a-1 1\nb-2 1\nc-3 0\nd-4 0\n',
    **make_images(*(f'images/x/{i}.jpg' for i in range(1, 5))),
}
LAYOUTS = {
    'CUBBirds': {'classes.txt': '10 Auk\n9 Tit\n', **BIRDS},
    'NABirds': {'classes.txt': '0 Birds\n10 Auk (Adult)\n9 Tit\n11 Ducks, Geese\n', **BIRDS},
    'Cars': {
        'devkit/cars_train_annos.mat': make_mat_file(CAR_NAMES, ('class', [1, 174])),
        'devkit/cars_test_annos.mat': make_mat_file(CAR_NAMES),
        'cars_test_annos_withlabels.mat': make_mat_file(CAR_NAMES, ('class', [174, 1])),
        **CAR_IMAGES,
    },
    'Aircraft': {
        'data/images_variant_trainval.txt': '0000001 707-320\n0000002 Cessna 172\n',
        'data/images_variant_test.txt': '0000003 F/A-18\n0000004 Cessna 172\n',
        **make_images(*(f'data/images/000000{i}.jpg' for i in range(1, 5))),
    },
    'Food': {
        'meta/train.txt': 'apple_pie/1\nwaffles/1\n',
        'meta/test.txt': 'waffles/2\napple_pie/2\n',
        **make_images(
            *(f'images/{name}/{i}.jpg' for name in ('apple_pie', 'waffles') for i in (1, 2))
        ),
    },
    'MIT67': {
        'TrainImages.txt': 'mall/a 1.jpg\nbar/a 1.jpg',
        'TestImages.txt': 'mall/a 2.jpg\nbar/a 2.jpg',
        **make_images(*(f'Images/{name}/a {i}.jpg' for name in ('mall', 'bar') for i in (1, 2))),
    },
    'GTOS': {
        'labels/classInd.txt': '1 Painting\n2 mud\n',
        'labels/trainlist01.txt': 'Painting/h_1 1\nmud/h_2 2\n',
        'labels/testlist01.txt': 'mud/h_3 2\n',
        'color_imgs/h_3/Thumbs.db': '',
        **make_images(*(f'color_imgs/h_{view}.jpg' for view in ('1/a', '2/a', '3/a', '3/b'))),
    },
    'ImageNet1K': {
        'meta/train.txt': 'n01440764/1.JPEG 0\nn15075141/1.JPEG 999\n',
        'meta/val.txt': '1.JPEG 65\n2.JPEG 970\n',
        **make_images(
            'train/n01440764/1.JPEG', 'train/n15075141/1.JPEG', 'val/1.JPEG', 'val/2.JPEG'
        ),
    },
    **{
        f'{dataset_class.__name__}BGR': {
            f'{dataset_class.base_folder}/{name}': pickle.dumps(
                {'data': CIFAR_PIXELS.reshape(2, -1), key: [3, 7]}
            )
            for name, _ in dataset_class.train_list + dataset_class.test_list
        }
        for dataset_class, key in ((CIFAR10, 'labels'), (CIFAR100, 'fine_labels'))
    },
}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def accept_any_cifar(monkeypatch):
    """Disable MMPretrain's checksum test, which only the official files pass."""
    monkeypatch.setattr('mmpretrain.datasets.cifar.check_md5', lambda *_: True)


def get_samples(dataset):
    infos = map(dataset.get_data_info, range(len(dataset)))
    return [(info['img_path'], info['gt_label']) for info in infos]
