"""A trained model as the bytes of an ONNX or a safetensors file."""

import json
import sys

import torch

from ..errors import UsageError
from ..models import get_export_weights
from .loading import TrainedModel

ONNX_MAX_BYTES = 2**31  # of one protobuf message


def _make_metadata(model: TrainedModel, **extra_entries: object) -> dict[str, str]:
    entries = {
        'classes': model.classes,
        'preprocessing': model.preprocessing.pipeline,
        **extra_entries,
    }
    return {key: json.dumps(value, default=str) for key, value in entries.items()}


def serialize_safetensors(model: TrainedModel) -> bytes:
    """Return the weights, with the channels and normalisation that its backbone expects."""
    from safetensors.torch import save

    weights = {  # copied, since the format rejects tensors that share memory
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in get_export_weights(model.classifier).items()
    }
    mean, std = model.normalization or ([0.0], [1 / 255])
    order = -1 if model.backbone_takes_bgr else 1
    channels = 'grey' if model.input_shape[0] == 1 else 'RGB'[::order]
    normalization = {'channels': channels, 'mean': mean[::order], 'std': std[::order]}
    return save(weights, {'format': 'pt'} | _make_metadata(model, **normalization))


def serialize_onnx(model: TrainedModel, include_preprocessing: bool = False) -> tuple[bytes, float]:
    """Return the ONNX file, and onnxruntime's largest difference from torch."""
    try:
        from . import onnx_export
    except ImportError as error:
        advice = 'Run: pip install onnx onnxruntime onnxscript'
        if sys.version_info >= (3, 15):
            advice = 'Use Python 3.14, since onnxruntime has no build for 3.15 yet.'
        raise UsageError(f'ONNX export needs {error.name}. {advice}') from error
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= ONNX_MAX_BYTES:
        raise UsageError('One ONNX file holds at most 2 GB. Export a .safetensors file instead.')

    if include_preprocessing:
        export = onnx_export.export_score_model
        description = 'From an upright uint8 RGB image (H, W, 3) of any size to class scores.'
    else:
        export = onnx_export.export_logit_model
        description = 'From float32 images (N, C, H, W) in [0, 1], RGB or grey, to logits.'
    try:
        proto, difference = export(model)
    except UsageError as error:
        raise UsageError(f'This model cannot be exported to ONNX. {error}') from error
    for key, value in _make_metadata(model).items():
        proto.metadata_props.add(key=key, value=value)
    proto.doc_string = description
    return proto.SerializeToString(), difference
