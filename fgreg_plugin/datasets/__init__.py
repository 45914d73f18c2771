"""Registered datasets."""

from ..images.decoding import decode_image, read_image
from ..images.image_files import list_images
from . import benchmarks
from .benchmarks.in_memory import Digits
from .benchmarks.list_files import CUBBirds
from .decoding import LoadImageFromFile
from .fashion_mnist import FashionMNIST
from .labelled_images import LabelledImages
from .load_transform import choose_load_transform

__all__ = [
    'CUBBirds',
    'Digits',
    'FashionMNIST',
    'LabelledImages',
    'LoadImageFromFile',
    'benchmarks',
    'choose_load_transform',
    'decode_image',
    'list_images',
    'read_image',
]
