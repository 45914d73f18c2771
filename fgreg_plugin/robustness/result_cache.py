"""Per-image results on disk, so that an interrupted evaluation resumes."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..attacks.surrogate import compute_gradient_norms, create_test_images
from ..optimization.frozen_model import get_model_device
from .records import ImageResult, serialize_fields

RESULT_KEYS = 'index label prediction digest top_logit correct fooled_by radius symptoms example'
SIGNATURE_TOLERANCES = (2e-5, 1e-2)  # of the logits and of the gradient norms, relative


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def compute_image_digest(image: Tensor, label: int) -> str:
    digest = hashlib.sha256(_view_bytes(image))
    digest.update(repr((label, tuple(image.shape))).encode())
    return digest.hexdigest()[:16]


def compute_fingerprint(settings: dict, models: Iterable[nn.Module]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode())
    for model in models:
        for tensor in (*model.parameters(), *model.buffers()):
            digest.update(_view_bytes(tensor))
    return digest.hexdigest()[:12]


def compute_signature(
    models: Iterable[nn.Module], shape: tuple[int, ...], device: torch.device
) -> list[list[float]]:
    """Return each model's logits and gradient norms on fixed images.

    They reveal a change of code that keeps the weights and the clean outputs, such as rounding.
    """
    signature = []
    for model in models:
        images = create_test_images(shape, get_model_device(model, device)).split(1)
        signature.append([x for image in images for x in model(image)[0, :16].tolist()])
        signature.append([float(compute_gradient_norms(model, image)) for image in images])
    return signature


def _is_same_signature(stored: list[list[float]], current: list[list[float]]) -> bool:
    return len(stored) == len(current) and all(
        np.allclose(old, new, rtol=0, atol=tolerance * np.abs(new).max())
        for old, new, tolerance in zip(stored, current, cycle(SIGNATURE_TOLERANCES))
    )


class ResultCache:
    """Each instance appends to its own file, so several processes can share a directory.

    A file's first line holds the models' signature, and each further line one image's result.
    """

    def __init__(self, directory: Path, fingerprint: str, signature: list[list[float]]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / f'{fingerprint}-{uuid.uuid4().hex[:8]}.jsonl'
        self._signature = signature
        self._results: dict[tuple[int, str], ImageResult] = {}
        for path in directory.glob(f'{fingerprint}-*.jsonl'):
            for line in path.read_bytes().splitlines():
                # A line that an interruption truncated is skipped, and its image evaluated again.
                with suppress(ValueError, TypeError):
                    record = json.loads(line)
                    if 'signature' not in record:
                        result = ImageResult(**record)
                        self._results[result.index, result.digest] = result
                    elif not _is_same_signature(record['signature'], signature):
                        break

    def get_result(self, current: ImageResult) -> ImageResult | None:
        """Return the cached result for an image, unless the model's clean output has changed."""
        cached = self._results.pop((current.index, current.digest), None)
        if cached is None or cached.prediction != current.prediction:
            return None
        cached.path = current.path
        is_close = abs(cached.top_logit - current.top_logit) <= 1e-3 * abs(current.top_logit)
        return cached if is_close else None

    def append_results(self, results: Sequence[ImageResult]) -> None:
        # Paths are omitted, since the cache may lie in a report directory that is shared.
        records = (serialize_fields(result, RESULT_KEYS) | {'path': None} for result in results)
        with self._path.open('a', encoding='utf-8') as file:
            if not file.tell():
                print(json.dumps({'signature': self._signature}), file=file)
            file.writelines(json.dumps(record) + '\n' for record in records)
