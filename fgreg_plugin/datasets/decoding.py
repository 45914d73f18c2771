"""The loading transform, which gives every config and MMPretrain's inferencer our decoder."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import cv2
import mmcv
import numpy as np
from mmengine import fileio
from mmpretrain.apis import image_classification
from mmpretrain.registry import TRANSFORMS

from ..errors import ConfigError, DataError
from ..images.decoding import decode_bgr, read_bytes
from ..images.headers import is_oversized_jpeg
from ..images.options import DEFAULT_OPTIONS, DecodingOptions


@TRANSFORMS.register_module(force=True)
class LoadImageFromFile(mmcv.transforms.LoadImageFromFile):
    """Load BGR pixels with `decode_bgr`, under MMCV's name so that every config uses it.

    It takes MMCV's options and those of `DecodingOptions`. Without the latter, MMCV still handles
    the other color types and backends, and every file that only it can decode.
    """

    is_deterministic = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{k: options[k] for k in options.keys() - DecodingOptions._fields})
        self.options = DecodingOptions.from_config(options)
        is_tiff_or_turbo = self.imdecode_backend in ('tifffile', 'turbojpeg')
        self._uses_mmcv = is_tiff_or_turbo or self.color_type not in ('color', 'grayscale')
        if self._uses_mmcv and self.options != DEFAULT_OPTIONS:
            raise ConfigError(
                f"LoadImageFromFile's {', '.join(DecodingOptions._fields)} do not apply with "
                f'color_type={self.color_type!r} and imdecode_backend={self.imdecode_backend!r}.'
            )

    def transform(self, results: dict) -> dict | None:
        if self._uses_mmcv:
            return super().transform(results)
        try:
            pixels = self._load_pixels(str(results['img_path']))
        except Exception:  # storage backends have their own error types
            if self.ignore_empty:
                return None
            raise
        if self.color_type == 'grayscale':
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
        results['img'] = pixels.astype(np.float32) if self.to_float32 else pixels
        results['img_shape'] = results['ori_shape'] = pixels.shape[:2]
        return results

    def _load_pixels(self, path: str) -> np.ndarray:
        if self.file_client_args is not None:
            content = bytes(fileio.FileClient(**self.file_client_args).get(path))
        elif self.backend_args or '://' in path:
            content = bytes(fileio.get(path, backend_args=self.backend_args))
        else:
            content = read_bytes(path)
        if self.options != DEFAULT_OPTIONS:  # which MMCV would ignore
            return decode_bgr(content, path, options=self.options)
        # The size stays MMCV's, since a later transform may crop at the file's own scale.
        if is_oversized_jpeg(content) and (pixels := self._decode_with_mmcv(content)) is not None:
            return pixels
        try:
            return decode_bgr(content, path)
        except DataError:
            if (pixels := self._decode_with_mmcv(content)) is None:
                raise
            return pixels

    def _decode_with_mmcv(self, content: bytes) -> np.ndarray | None:
        with suppress(Exception):
            return mmcv.imfrombytes(content, backend=self.imdecode_backend)
        return None


def _read_inferencer_input(source: Any, **options: Any) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    return LoadImageFromFile(**options)({'img_path': source})['img']


def _preprocess_with_loader(inferencer: Any, inputs: Iterable, batch_size: int = 1) -> Iterator:
    loader = inferencer.config.test_dataloader.dataset.pipeline[0]
    options = {key: loader[key] for key in DecodingOptions._fields if key in loader}
    images = (_read_inferencer_input(source, **options) for source in inputs)
    return _upstream_preprocess(inferencer, images, batch_size)


# MMPretrain's inferencer skips the pipeline's loading transform.
_upstream_preprocess = image_classification.ImageClassificationInferencer.preprocess
image_classification.ImageClassificationInferencer.preprocess = _preprocess_with_loader
image_classification.imread = _read_inferencer_input
