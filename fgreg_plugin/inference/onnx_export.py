"""A trained model as an ONNX graph, which is checked in onnxruntime. Needs the `onnx` extra."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401  (torch's exporter needs it)
import torch
from onnx import helper
from torch import Tensor, nn

from ..errors import UsageError, get_first_line
from .conversion import (
    SingleImageModel,
    check_outputs,
    create_random_pixels,
    suppress_exporter_logs,
)
from .loading import TrainedModel
from .onnx_preprocessing import build_preprocessing_graph
from .preprocessing import create_probe_images

MAX_PIXEL_DIFFERENCE = 0.5  # the mean, of 255: OpenCV and Pillow compute in fixed point


def _export_module(module: nn.Module, example: Tensor, names: list[str], **options: Any) -> Any:
    """Return the `ModelProto` of a module, with `names` for its input and output."""
    try:
        with suppress_exporter_logs():
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=names[:1],
                output_names=names[1:],
                dynamo=True,
                verbose=False,
                **options,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(get_first_line(error.__cause__ or error)) from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField('metadata_props')  # stack traces, with the paths of this machine
    return proto


def _run_graph(proto: onnx.ModelProto, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Return onnxruntime's output for each input, or raise a `UsageError`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # the exception has the same text
    try:
        content, providers = proto.SerializeToString(), ['CPUExecutionProvider']
        session = onnxruntime.InferenceSession(content, options, providers)
        return [session.run(None, {proto.graph.input[0].name: item})[0] for item in inputs]
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise UsageError(get_first_line(error)) from error


def _map_over_batch(proto: onnx.ModelProto) -> None:
    """Turn a graph from one image (C, H, W) into one that runs it on each image of a batch."""
    body = proto.graph
    values = []
    for name, value in (('images', body.input[0]), ('logits', body.output[0])):
        shape = ['batch', *(dim.dim_value for dim in value.type.tensor_type.shape.dim)]
        values.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    scan = helper.make_node('Scan', ['images'], ['logits'], body=body, num_scan_inputs=1)
    proto.graph.CopyFrom(helper.make_graph([scan], 'batch', values[:1], values[1:]))


def export_logit_model(model: TrainedModel) -> tuple[onnx.ModelProto, float]:
    """Return the graph from `images` to `logits`, and its largest difference from torch."""
    images = torch.rand(6, *model.input_shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(images[2:]).numpy()

    def check_graph(proto: onnx.ModelProto) -> float:
        parts = np.split(images[2:].numpy(), [1])  # other batch sizes than the traced one
        return check_outputs(np.concatenate(_run_graph(proto, parts)), expected)

    with suppress(UsageError):
        shapes = [{0: torch.export.Dim('batch')}]
        proto = _export_module(model, images[:2], ['images', 'logits'], dynamic_shapes=shapes)
        return proto, check_graph(proto)
    # Some backbones, such as MMPretrain's Swin, turn the batch size into a constant.
    module = nn.Sequential(nn.Unflatten(0, (1, -1)), model, nn.Flatten(0))
    proto = _export_module(module, images[0], ['one_image', 'one_row'])
    _map_over_batch(proto)
    return proto, check_graph(proto)


def export_score_model(model: TrainedModel) -> tuple[onnx.ModelProto, float]:
    """Return the graph from `image` to `scores`, and its largest difference from torch."""
    steps = model.preprocessing.get_steps()
    preprocessing = build_preprocessing_graph(steps, model.loader.get('min_side'))
    module = SingleImageModel(nn.Sequential(model, nn.Softmax(1), nn.Flatten(0)))
    with torch.no_grad():  # a module may cache tensors in its first pass, which tracing would fake
        module(example := create_random_pixels(model, 1)[0])
    proto = _export_module(module, example, ['pixels', 'scores'])
    versions = dict(opset_imports=proto.opset_import, ir_version=proto.ir_version)
    images = create_probe_images()
    resized = _run_graph(helper.make_model(preprocessing, **versions), images)
    nodes = [*preprocessing.node, *proto.graph.node]
    proto.graph.ClearField('node')
    proto.graph.node.extend(nodes)
    proto.graph.input[0].CopyFrom(preprocessing.input[0])

    differences = []
    for image, pixels, scores in zip(images, resized, _run_graph(proto, images)):
        expected = model.preprocess(image).permute(1, 2, 0).numpy() * 255
        if pixels.shape != expected.shape or abs(pixels - expected).mean() > MAX_PIXEL_DIFFERENCE:
            raise UsageError("Its resized pixels differ from the test pipeline's.")
        with torch.no_grad():
            differences.append(check_outputs(scores, module(torch.tensor(pixels)).numpy()))
    return proto, max(differences)
