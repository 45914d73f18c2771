"""The plain steps and their ONNX graph, with MMPretrain's own transforms as the oracle."""

import numpy as np
import pytest
from PIL import Image
from torch import nn

from fgreg_plugin import UsageError
from fgreg_plugin.inference.preprocessing import Preprocessing
from fgreg_plugin.runtime.pipeline import apply_steps

from .helpers import LOAD, PACK

PILLOW = dict(backend='pillow', interpolation='bicubic')
CROP = dict(type='CenterCrop', crop_size=(27, 24))
PIPELINES = {
    'cv2': [LOAD, dict(type='Resize', scale=(36, 33)), CROP],
    'cv2 bicubic': [LOAD, dict(type='ResizeEdge', scale=32, interpolation='bicubic'), CROP],
    'pillow': [LOAD, dict(type='Resize', scale=(32, 28), **PILLOW)],
    'pillow bilinear': [LOAD, dict(type='ResizeEdge', scale=32, backend='pillow'), CROP],
    'efficientnet': [LOAD, dict(type='EfficientNetCenterCrop', crop_size=30, crop_padding=7)],
    'torchvision': [
        LOAD,
        dict(type='NumpyToPIL', to_rgb=True),
        dict(type='torchvision/Resize', size=32, interpolation='bicubic'),
        dict(type='torchvision/CenterCrop', size=(25, 28)),
    ],
    'halved': [LOAD | dict(min_side=40), dict(type='Resize', scale=(32, 32))],
    'FashionMNIST': [],
    'CIFAR10': [],
}
SIZES = ((97, 64), (64, 101), (333, 500), (32, 32), (12, 17))


def build_preprocessing(pipeline, dataset='CustomDataset'):
    classifier = nn.Module()
    classifier.data_preprocessor = None
    return Preprocessing([*pipeline, PACK], dataset, classifier)


def generate_cases(preprocessing):
    """Yield RGB noise of each size, with the pixels (H, W, C) that MMPretrain makes of it."""
    for size in SIZES:
        rgb = np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8)
        pixels = preprocessing(Image.fromarray(rgb)).permute(1, 2, 0).numpy()
        yield rgb, pixels[..., ::-1] if preprocessing.gives_bgr else pixels


@pytest.mark.parametrize('name', sorted(PIPELINES.keys() - {'halved'}))
def test_the_steps_give_the_same_pixels(name):
    preprocessing = build_preprocessing(PIPELINES[name], name)
    steps = preprocessing.get_steps()
    for rgb, expected in generate_cases(preprocessing):
        np.testing.assert_array_equal(apply_steps(steps, rgb[..., ::-1].copy()), expected)


@pytest.mark.parametrize('name', PIPELINES)
def test_the_onnx_graph_gives_the_pixels_within_rounding(name):
    onnxruntime, helper = pytest.importorskip('onnxruntime'), pytest.importorskip('onnx.helper')
    from fgreg_plugin.inference.onnx_preprocessing import build_preprocessing_graph

    preprocessing = build_preprocessing(PIPELINES[name], name)
    min_side = preprocessing.pipeline[0].get('min_side')
    graph = build_preprocessing_graph(preprocessing.get_steps(), min_side)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid('', 20)], ir_version=10)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for rgb, expected in generate_cases(preprocessing):
        (actual,) = session.run(None, {'image': rgb})
        assert actual.shape == expected.shape
        differences = np.abs(actual.astype(int) - expected)
        # Repeated halving weights the last pixels of an odd side unlike Pillow's one reduction.
        inner = differences[:-1, :-1] if min_side else differences
        assert inner.max() <= 2 and inner.mean() < 0.3


@pytest.mark.parametrize(
    ('transforms', 'message'),
    [
        ([], 'one shape'),
        ([dict(type='ResizeEdge', scale=32)], 'one shape'),
        ([dict(type='Resize', scale=(32, 32), interpolation='lanczos')], 'lanczos'),
        ([dict(type='Resize', scale=(32, 32)), dict(type='Pad', size=(40, 40))], 'Pad'),
        ([dict(type='Resize', scale=(9, 9)), CROP | dict(auto_pad=True)], 'An option'),
    ],
)
def test_a_pipeline_without_equivalent_steps_is_rejected(transforms, message):
    with pytest.raises(UsageError, match=message):
        build_preprocessing([LOAD, *transforms]).get_steps()
