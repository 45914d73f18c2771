"""A pipeline's `Step`s as an ONNX graph that reproduces OpenCV's and Pillow's pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper, parser

from ..runtime.pipeline import Step

RESIZE_MODES = {'bilinear': 'linear', 'bicubic': 'cubic'}
# Pillow widens its kernel by the scale, and renormalizes it at the border. OpenCV does neither.
RESIZE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    'cv2': dict(cubic_coeff_a=-0.75),
    'pillow': dict(cubic_coeff_a=-0.5, antialias=1, exclude_outside=1),
}
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)
MAX_HALVINGS = 16
HALVING_LOOP_BODY = """
    halve (int64 index, bool goes_on, float[?,?,?,?] large) => (bool again, float[?,?,?,?] small) {
        again = Identity (goes_on)
        small = AveragePool <kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1> (large)
    }
"""


class _GraphBuilder:
    """Collects nodes. A value is its name, and an image is float (1, C, H, W) in [0, 255]."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output. An input that is not a name becomes a constant."""
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        output = f'preprocessing_{len(self.nodes)}'
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        return self.add_node('Constant', value=numpy_helper.from_array(array))

    def round_pixels(self, image: str) -> str:
        add = self.add_node
        return add('Clip', add('Floor', add('Add', image, 0.5)), 0.0, 255.0)

    def halve_image(self, image: str, min_side: int) -> str:
        """Halve an image while its shorter side keeps `min_side` pixels, as the decoder does."""
        add = self.add_node
        short_side = add('ReduceMin', add('Shape', image, start=2))
        is_halved = add('GreaterOrEqual', short_side, min_side * 2 ** np.arange(1, MAX_HALVINGS))
        count = add('ReduceSum', add('Cast', is_halved, to=TensorProto.INT64), keepdims=0)
        body = parser.parse_graph(HALVING_LOOP_BODY)
        return self.round_pixels(add('Loop', count, True, image, body=body))

    def _compute_area_weights(self, image: str, axis: int, length: int) -> str:
        """Return the fraction (length, n) of each output pixel that each input pixel covers."""
        add = self.add_node
        side = add('Cast', add('Gather', add('Shape', image), axis), to=TensorProto.FLOAT)
        starts = add('Div', add('Mul', add('Range', 0.0, side, 1.0), float(length)), side)
        ends = add('Add', starts, add('Div', float(length), side))
        edges = np.arange(length, dtype=np.float32)[:, None]
        return add('Relu', add('Sub', add('Min', ends, edges + 1), add('Max', starts, edges)))

    def resize_image(self, image: str, step: Step) -> str:
        add = self.add_node
        if step.interpolation == 'area':
            rows, columns = (self._compute_area_weights(image, 2 + i, step.size[i]) for i in (0, 1))
            image = add('MatMul', rows, add('MatMul', image, add('Transpose', columns)))
            return self.round_pixels(image)
        size: Any = np.array(step.size)
        old_size = add('Shape', image, start=2)
        if step.operation == 'resize_edge':
            size = add('Div', add('Mul', old_size, size), add('ReduceMin', old_size))
        # Pillow resizes the width, rounds to 8 bits, and then resizes the height.
        is_pillow = step.backend == 'pillow'
        sizes = [add('Where', [True, False], old_size, size), size] if is_pillow else [size]
        attributes = RESIZE_ATTRIBUTES[step.backend] | {'mode': RESIZE_MODES[step.interpolation]}
        for size in sizes:
            shape = add('Concat', add('Shape', image, end=2), size, axis=0)
            image = self.round_pixels(add('Resize', image, '', '', shape, **attributes))
        return image

    def crop_image(self, image: str, step: Step) -> str:
        add = self.add_node
        old_size = add('Cast', add('Shape', image, start=2), to=TensorProto.DOUBLE)
        size: Any = np.array(step.size, np.float64)
        if step.operation == 'crop_fraction':
            size = add('Mul', add('ReduceMin', old_size), np.float64(step.fraction))
        start = add('Round', add('Div', add('Sub', old_size, size), np.float64(2)))
        bounds = (start, add('Add', start, size))
        return add('Slice', image, *(add('Cast', x, to=TensorProto.INT64) for x in bounds), [2, 3])


def build_preprocessing_graph(steps: Sequence[Step], min_side: int | None) -> GraphProto:
    """Return a graph from `image`, uint8 RGB (H, W, 3), to `pixels`, as `apply_steps` gives them.

    Args:
        steps: The pipeline.
        min_side: That of the pipeline's loader.
    """
    add = (builder := _GraphBuilder()).add_node
    image = add('Unsqueeze', add('Transpose', 'image', perm=[2, 0, 1]), [0])
    image = add('Cast', image, to=TensorProto.FLOAT)
    image = builder.halve_image(image, min_side) if min_side else image
    for step in steps:
        if step.operation == 'gray':
            image = builder.round_pixels(add('Conv', image, LUMA_WEIGHTS))
        elif 'crop' in step.operation:
            image = builder.crop_image(image, step)
        else:
            image = builder.resize_image(image, step)
    image = add('Transpose', add('Squeeze', image, [0]), perm=[1, 2, 0])
    builder.nodes.append(helper.make_node('Cast', [image], ['pixels'], to=TensorProto.UINT8))
    return helper.make_graph(
        builder.nodes,
        'preprocessing',
        [helper.make_tensor_value_info('image', TensorProto.UINT8, ['height', 'width', 3])],
        [helper.make_tensor_value_info('pixels', TensorProto.UINT8, [None] * 3)],
    )
