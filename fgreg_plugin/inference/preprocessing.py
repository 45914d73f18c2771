"""A model's test pipeline, for any image."""

import os
from typing import Any, Literal

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose
from mmpretrain.registry import TRANSFORMS
from torch import Tensor, nn

from ..datasets.common import get_inner_datasets
from ..errors import UsageError
from ..images.decoding import decode_image
from ..images.options import DecodingOptions
from ..runtime.pipeline import FILTERS, Step, apply_steps
from ..runtime.prediction import ImageSource, convert_for_decoder

# These datasets hold RGB or grey arrays of one size, so their pipelines neither load nor resize.
# Any other dataset's arrays are taken to be BGR if the preprocessor has `to_rgb`, and else RGB.
ARRAY_SIDES = {'CIFAR10': 32, 'CIFAR100': 32, 'Digits': 8, 'FashionMNIST': 28, 'MNIST': 28}
GREY_DATASETS = ('Digits', 'FashionMNIST', 'MNIST')
PROBE_SIDE = 224
DEFAULT_LOADER = {'type': 'LoadImageFromFile', 'color_type': 'color'}


@TRANSFORMS.register_module()
class ConvertLoadedImage(BaseTransform):
    """Turns a loader's BGR image into `colours`, and into a square if given a `side`."""

    def __init__(self, colours: Literal['GRAY', 'RGB'], side: int | None = None) -> None:
        self.colours, self.side = colours, side

    def transform(self, results: dict) -> dict:
        image = cv2.cvtColor(results['img'], getattr(cv2, f'COLOR_BGR2{self.colours}'))
        if self.side:
            image = cv2.resize(image, (self.side, self.side), interpolation=cv2.INTER_AREA)
        return results | {'img': image, 'img_shape': image.shape[:2]}


def get_test_dataset_config(config: dict) -> dict:
    """Return the config of the test data, or else the validation data, without its wrappers."""
    loader = config.get('test_dataloader') or config.get('val_dataloader') or {}
    if 'pipeline' not in (dataset := get_inner_datasets(loader)[0]):
        raise UsageError('The config has no test pipeline, so the preprocessing is unknown.')
    return dataset


def create_probe_images() -> list[np.ndarray]:
    """Return seeded uint8 noise (H, W, 3): wide, tall and tiny, with odd margins to crop."""
    generator = np.random.default_rng(0)
    sizes = ((281, 406), (375, 250), (9, 7))
    return [generator.integers(0, 256, (*size, 3), np.uint8) for size in sizes]


def _convert_to_steps(transform: Any) -> list[Step]:
    """Describe a built transform. Only running the result shows whether no option was missed."""
    transform = getattr(transform, 't', transform)  # MMPretrain wraps torchvision's
    is_torchvision = type(transform).__module__.startswith('torchvision')
    match type(transform).__name__:
        case 'PackInputs' | 'NumpyToPIL' | 'PILToNumpy':
            return []
        case 'ConvertLoadedImage':
            steps = [Step('gray')] if transform.colours == 'GRAY' else []
            side = transform.side
            return [*steps, Step('resize', [side, side], 'cv2', 'area')] if side else steps
        case 'CenterCrop':
            return [Step('crop', transform.size if is_torchvision else transform.crop_size[::-1])]
        case 'Resize' if is_torchvision:
            size = np.atleast_1d(transform.size).tolist()
            operation: Any = 'resize_edge' if len(size) == 1 else 'resize'
            return [Step(operation, size, 'pillow', transform.interpolation.value)]
        case 'Resize' if transform.scale:
            size = transform.scale[::-1]
            return [Step('resize', size, transform.backend, transform.interpolation)]
        case 'ResizeEdge' if transform.interpolation != 'area':
            size = [transform.scale]
            return [Step('resize_edge', size, transform.backend, transform.interpolation)]
        case 'EfficientNetCenterCrop':
            side = transform.crop_size
            return [
                Step('crop_fraction', fraction=side / (side + transform.crop_padding)),
                Step('resize', [side] * 2, transform.backend, transform.interpolation),
            ]
    raise UsageError(f"The test pipeline's {type(transform).__name__} has no equivalent.")


def _apply_transforms(steps: Compose, image: np.ndarray) -> Tensor:
    size = image.shape[:2]
    return steps({'img': image, 'img_shape': size, 'ori_shape': size})['inputs']


class Preprocessing:
    """Maps an image to the 8-bit pixels (C, H, W) that a test run gives the classifier.

    Attributes:
        pipeline: The config of the steps. The first reads a file as BGR.
        gives_bgr: Whether the pixels are still in that order at the end.
        shape: Their shape; for a square image, if the pipeline keeps the aspect ratio.
    """

    def __init__(self, pipeline: list[dict], dataset_type: str, classifier: Any) -> None:
        has_loader = 'Load' in str(pipeline[0]['type'])
        loader = pipeline[0] if has_loader else {'type': 'LoadImageFromFile'}
        steps = pipeline[1:] if has_loader else pipeline
        dataset = dataset_type.rpartition('.')[2]
        side = None if has_loader else ARRAY_SIDES.get(dataset)
        first_conv = next((m for m in classifier.modules() if isinstance(m, nn.Conv2d)), None)
        # Grey data can feed a backbone of three channels too: three means broadcast it.
        has_grey_data = loader.get('color_type') == 'grayscale' or dataset in GREY_DATASETS
        if has_grey_data or (first_conv is not None and first_conv.in_channels == 1):
            # In a step of its own, since MMPretrain's inferencer puts its loader in place of ours.
            loader = loader | {'color_type': 'color'}
            steps = [{'type': 'ConvertLoadedImage', 'colours': 'GRAY', 'side': side}, *steps]
        elif side or not (has_loader or getattr(classifier.data_preprocessor, 'to_rgb', False)):
            steps = [{'type': 'ConvertLoadedImage', 'colours': 'RGB', 'side': side}, *steps]
        self.pipeline = [loader, *steps]
        # The default loader would pass a damaged or oversized file on to MMCV's decoder.
        options = {key: loader[key] for key in loader.keys() - DecodingOptions._fields}
        is_default = {'color_type': 'color'} | options == DEFAULT_LOADER
        self._load, self._steps = None if is_default else TRANSFORMS.build(loader), Compose(steps)

        # Any step may swap the channels, so see where a red image's ends up.
        depth = np.float32 if loader.get('to_float32') else np.uint8
        pixels = self.preprocess_decoded(np.full((PROBE_SIDE, PROBE_SIDE, 3), (0, 0, 255), depth))
        if pixels.dtype != torch.uint8:
            raise UsageError(
                f'The test pipeline gives {pixels.dtype}, not 8-bit pixels. Remove Normalize or '
                'to_float32 from it, and set mean and std in data_preprocessor.'
            )
        self.gives_bgr = int(pixels.sum((1, 2)).argmax()) == 2
        self.shape = tuple(pixels.shape)

    def __call__(self, image: ImageSource) -> Tensor:
        if self._load and isinstance(image, str | os.PathLike):
            return self._steps(self._load({'img_path': os.fspath(image)}))['inputs']
        return self.preprocess_decoded(decode_image(convert_for_decoder(image), self.pipeline[0]))

    def get_steps(self) -> list[Step]:
        """Return the pipeline as plain data, or raise unless that gives the same pixels."""
        if self._load:
            raise UsageError(f"The test pipeline's loader has no equivalent: {self.pipeline[0]}.")
        steps = [step for item in self._steps.transforms for step in _convert_to_steps(item)]
        for step in steps:
            if step.interpolation not in FILTERS.get(step.backend, ()):
                raise UsageError(f"{step.backend}'s {step.interpolation} filter has no equivalent.")
        for bgr in create_probe_images():
            expected = self.preprocess_decoded(bgr.copy()).numpy()[:: -1 if self.gives_bgr else 1]
            if expected.shape != self.shape:
                raise UsageError('The test pipeline does not resize every image to one shape.')
            if not np.array_equal(apply_steps(steps, bgr), expected.transpose(1, 2, 0)):
                raise UsageError('An option of the test pipeline has no equivalent.')
        return steps

    def preprocess_decoded(self, bgr: np.ndarray) -> Tensor:
        """Preprocess a file that is already decoded."""
        return _apply_transforms(self._steps, bgr)

    def preprocess_array(self, image: np.ndarray) -> Tensor:
        """Preprocess an array as the dataset holds it, with the right colors and size."""
        steps = [step for step in self._steps.transforms if type(step) is not ConvertLoadedImage]
        return _apply_transforms(Compose(steps), image)
