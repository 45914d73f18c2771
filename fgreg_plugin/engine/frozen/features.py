"""Runs a classifier's backbone once on each image, and keeps the result on disk."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.dist import is_main_process
from torch import Tensor
from tqdm import tqdm

from ...datasets.fast.cache import CacheDirectory, NotCacheableError, compute_transform_key
from ...errors import check_finite
from ...images.image_files import THREADS
from ...optimization.isolation import disable_tf32, retain_freed_memory
from ...optimization.out_of_memory import BatchSplitter
from ...patches.amp import has_fast_bf16
from ...signals import raise_pending_signal
from ..fast.loops import FastOptions

CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 8, 64
IMAGES_PER_FILE, MAX_FILE_COUNT = 32, 128  # each mapped file holds a descriptor
type Selector = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class FeatureExtractor:
    """Computes `select(classifier.extract_feat(image))`, flattened to one row for each image.

    Args:
        classifier: An `ImageClassifier`, which is put in evaluation mode.
        pipeline: The deterministic transforms from a path to packed inputs.
        select: Returns the tensors (B, ...) to keep.
        options: The fast path's, of which `bf16` and `cache_gb` apply.
    """

    def __init__(
        self, classifier: Any, pipeline: Compose, select: Selector, options: FastOptions
    ) -> None:
        self.classifier, self.pipeline, self._select = classifier.eval(), pipeline, select
        self.device, self.options = torch.device(classifier.data_preprocessor.device), options
        self.uses_bf16 = has_fast_bf16() if options.bf16 is None else options.bf16
        self._splitter = BatchSplitter()

    def use_autocast(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def _read_image(self, path: str) -> Tensor:
        return self.pipeline({'img_path': path})['inputs']

    @torch.no_grad()
    def _compute_outputs(self, images: Tensor) -> Sequence[Tensor]:
        inputs = self.classifier.data_preprocessor({'inputs': images})['inputs']
        with self.use_autocast(), disable_tf32(self.device):
            return self._select(self.classifier.extract_feat(inputs))

    def compute_shapes(self, path: str) -> list[tuple[int, ...]]:
        """Return the shape of each selected tensor, for one image."""
        return [output.shape[1:] for output in self._compute_outputs(self._read_image(path)[None])]

    def _compute_rows(self, images: Tensor) -> np.ndarray:
        rows = torch.cat([output.flatten(1).float() for output in self._compute_outputs(images)], 1)
        check_finite(rows)
        return rows.cpu().numpy()

    def generate_rows(self, paths: Sequence[str], bar: tqdm) -> Iterator[np.ndarray]:
        """Yield the rows of `paths` in batches, while the next batch is decoded."""
        size = CPU_BATCH_SIZE if self.device.type == 'cpu' else ACCELERATOR_BATCH_SIZE
        batches = [*batched(paths, size)]
        with ThreadPoolExecutor(THREADS) as pool, retain_freed_memory():
            pending = pool.map(self._read_image, batches[0])
            for following in [*batches[1:], ()]:
                raise_pending_signal()
                images, pending = torch.stack([*pending]), pool.map(self._read_image, following)
                yield from self._splitter.map_chunks(
                    lambda rows, images=images: self._compute_rows(images[rows]),  # type: ignore[misc]
                    len(images),
                )
                bar.update(len(images))


def create_progress_bar(image_count: int) -> tqdm:
    disable = None if is_main_process() else True
    return tqdm(desc='Running the backbone', total=image_count, leave=False, disable=disable)


def _compute_model_key(extractor: FeatureExtractor, config: Any) -> str:
    settings = config, extractor.uses_bf16, extractor.device.type
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    digest.update(compute_transform_key(extractor.pipeline.transforms[:-1]).encode())
    for name, value in extractor.classifier.state_dict().items():
        if not name.startswith('head.'):
            digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


class FeatureCache:
    """Each image's outputs of a `FeatureExtractor`, memory-mapped in float16.

    Files are keyed by the images' content. So an interrupted run continues where it stopped, and
    one after corrected labels or renamed files computes nothing.

    Args:
        extractor: Computes what the cache lacks.
        paths: The images.
        digests: The digest of each one's bytes.
        config: Whatever else the outputs depend on, beside the weights and the transforms.
        directory: For temporary files, if the user's cache has no room.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        paths: Sequence[str],
        digests: Sequence[str],
        config: Any,
        directory: str,
    ) -> None:
        self.shapes = extractor.compute_shapes(paths[0])
        self._ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        path_by_digest, buckets = dict(zip(digests, paths)), defaultdict(list)
        file_count = min(2 ** (len(paths) // IMAGES_PER_FILE).bit_length(), MAX_FILE_COUNT)
        for digest in sorted(path_by_digest):
            buckets[int(digest, 16) % file_count].append(digest)
        cache, rows = CacheDirectory(extractor.options.cache_gb), dict[str, np.ndarray]()
        key = _compute_model_key(extractor, config)
        with create_progress_bar(len(path_by_digest)) as bar:
            for bucket in buckets.values():
                shape, sources = (len(bucket), self._ends[-1]), [*map(path_by_digest.get, bucket)]
                try:
                    chunks = extractor.generate_rows(sources, bar)  # type: ignore[arg-type]
                    array = cache.fetch_array(f'{key} {bucket}', shape, np.float16, chunks)
                except NotCacheableError:
                    with TemporaryFile(dir=directory) as file:
                        chunks = extractor.generate_rows(sources, bar)  # type: ignore[arg-type]
                        file.writelines(chunk.astype(np.float16).tobytes() for chunk in chunks)
                        file.flush()
                        array = np.asarray(np.memmap(file, np.float16, 'r', shape=shape))
                rows.update(zip(bucket, array))
                bar.update(len(rows) - bar.n)
        self._rows = [rows[digest] for digest in digests]

    def read_output(
        self, output_index: int, indices: Sequence[int], positions: np.ndarray | None = None
    ) -> Tensor:
        """Return one output (B, ...) of the images at `indices`; of each, only `positions`."""
        columns, shape = slice(*self._ends[output_index:][:2]), self.shapes[output_index]
        outputs = [self._rows[index][columns].reshape(shape) for index in indices]
        if positions is not None:
            outputs = [output[selection] for output, selection in zip(outputs, positions)]
        return torch.from_numpy(np.stack(outputs)).float()
