"""The fast path's data loader, and its choice between cached, batched and per-image transforms."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.dist import get_rank
from mmengine.logging import print_log
from mmpretrain.datasets.transforms import PackInputs
from mmpretrain.structures import DataSample
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from ...optimization.isolation import isolate_global_state
from .cache import NotCacheableError, get_deterministic_prefix, load_cached_images
from .sources import (
    BatchRequest,
    PerImageSource,
    StackedSource,
    make_batched_augmentation,
    move_to_device,
)

# Of an accelerator's free memory. Training images get the most, since every step reads them.
DEVICE_MEMORY_FRACTIONS = {'train': 0.2, 'val': 0.01, 'test': 0.01}
SHARED_MEMORY_PATH = '/dev/shm'
PAGE_BYTES = 4096  # the least that a tensor takes there, such as a label
WORKER_SETTINGS = (
    *('num_workers', 'timeout', 'worker_init_fn'),
    *('multiprocessing_context', 'prefetch_factor', 'persistent_workers'),
)


def fit_workers_to_shared_memory(loader: Any) -> None:
    """Lower `num_workers` until the queued batches fit /dev/shm, which is small in containers."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers
    if not (has_workers and os.path.isdir(SHARED_MEMORY_PATH)):
        return
    if isinstance(loader.dataset, IterableDataset) or not len(loader.dataset):
        return
    with isolate_global_state(0, torch.device('cpu')):  # the transforms draw random numbers
        leaves = tree_leaves(loader.dataset[0])
    item_bytes = sum(getattr(leaf, 'nbytes', 0) + PAGE_BYTES for leaf in leaves)
    worker_bytes = item_bytes * (loader.batch_size or 1) * (loader.prefetch_factor + 1)
    free_bytes = shutil.disk_usage(SHARED_MEMORY_PATH).free
    # Each local process has a training and a validation loader.
    worker_limit = free_bytes // (2 * int(os.getenv('LOCAL_WORLD_SIZE', 1)) * worker_bytes)
    if worker_limit < loader.num_workers:
        message = (
            f'Using num_workers={worker_limit} instead of {loader.num_workers}: '
            f'{SHARED_MEMORY_PATH} has {free_bytes / 1e6:,.0f} MB free, and each worker queues '
            f'{worker_bytes / 1e6:,.0f} MB. In Docker, raise --shm-size.'
        )
        print_log(message, 'current', logging.WARNING)
        loader.num_workers = worker_limit
        loader.timeout = loader.timeout if worker_limit else 0


class LoaderPlan(NamedTuple):
    source: StackedSource | PerImageSource
    summary: str
    augmentations: Sequence[Any] = ()
    needs_workers: bool = True


def _format_names(transforms: Sequence[Any]) -> str:
    return ', '.join(type(transform).__name__ for transform in transforms)


def _get_transforms(dataset: Any) -> list[Any]:
    for method in ('__getitem__', 'prepare_data'):
        if getattr(type(dataset), method, None) is not getattr(BaseDataset, method):
            raise NotCacheableError(f'{type(dataset).__name__} overrides {method}')
    transforms = dataset.pipeline.transforms
    if type(transforms[-1]) is not PackInputs or transforms[-1].input_key != 'img':
        raise NotCacheableError('the pipeline does not end with PackInputs')
    return transforms


def make_loader_plan(dataset: Any, device: torch.device, cache_gb: float, stage: str) -> LoaderPlan:
    """Fill the cache, and decide which transforms run on batches and which on single images."""
    try:
        transforms = _get_transforms(dataset)
        prefix = get_deterministic_prefix(transforms)
        if prefix and stage == 'test':
            raise NotCacheableError('they are read only once')
        images = load_cached_images(dataset, prefix, cache_gb)
    except NotCacheableError as reason:
        return LoaderPlan(PerImageSource(dataset), f'images are not cached, since {reason}.')

    size, remaining = images.pixels.nbytes, transforms[len(prefix) :]
    location = f'after {_format_names(prefix)} in {images.path}' if prefix else 'in memory'
    summary = f'{size / 1e6:,.1f} MB of images are cached {location}'
    augmentations = list(map(make_batched_augmentation, remaining[:-1]))
    unbatched = _format_names([t for t, batched in zip(remaining, augmentations) if not batched])
    if unbatched or (images.shapes != images.shapes[0]).any():
        cause = f'{unbatched} cannot be batched' if unbatched else 'their sizes differ'
        summary += f'; {_format_names(remaining)} run on single images, since {cause}.'
        return LoaderPlan(PerImageSource(dataset, images, remaining), summary)
    source, backend = StackedSource(dataset, images), torch.get_device_module(device)
    free_bytes = backend.mem_get_info(device)[0] if hasattr(backend, 'mem_get_info') else 0
    if is_resident := size < DEVICE_MEMORY_FRACTIONS[stage] * free_bytes:
        source.upload_images(device)
        summary += f' and on {device}'
    summary += f'; {_format_names(remaining[:-1])} run on whole batches.' if augmentations else '.'
    return LoaderPlan(source, summary, augmentations, device.type != 'cpu' and not is_resident)


class Batch(dict):
    """Holds 'inputs' and 'labels' on the device, and the images' 'indices' and 'paths'.

    MMPretrain's 'data_samples' are built lazily, for a hook or a metric that reads them.
    """

    def __missing__(self, key: str) -> list[DataSample]:
        if key != 'data_samples':
            raise KeyError(key)
        pairs = zip(self.get_metainfo(), self['labels'])
        self[key] = [DataSample(metainfo=info).set_gt_label(label) for info, label in pairs]
        return self[key]

    def get(self, key: str, default: Any = None) -> Any:
        """Build 'data_samples' too, since `model.val_step(batch)` reads them through `get`."""
        return self[key] if key == 'data_samples' else super().get(key, default)

    def get_metainfo(self) -> list[dict]:
        return [
            {'sample_idx': index} | ({'img_path': path} if path else {})
            for index, path in zip(self['indices'], self['paths'])
        ]


class BatchLoader:
    """Wraps a `DataLoader`, and yields its sampler's batches in the same order, as `Batch`es.

    An epoch's augmentation is seeded from NumPy's global generator and the process's rank.
    """

    def __init__(self, loader: Any, device: torch.device, cache_gb: float, stage: str) -> None:
        self._loader, self._device, self._cache_gb, self._stage = loader, device, cache_gb, stage
        self._requests: list[BatchRequest] = []
        self._pipeline_repr = ''
        # MMPretrain's SwitchRecipeHook clears this attribute when it has changed the pipeline.
        self._iterator: tuple[LoaderPlan, DataLoader] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, '_loader'), name)

    def __len__(self) -> int:
        return len(self._loader)

    def prepare_data(self) -> tuple[LoaderPlan, DataLoader]:
        """Fill the cache and build the inner loader, unless the pipeline is unchanged."""
        pipeline_repr = repr(getattr(self.dataset, 'pipeline', None))
        if self._iterator is None or pipeline_repr != self._pipeline_repr:
            self._iterator = None  # frees the device's copy before another is allocated
            plan = make_loader_plan(self.dataset, self._device, self._cache_gb, self._stage)
            print_log(f'Fast path, {self._stage} data: {plan.summary}', 'current')
            if plan.needs_workers:
                fit_workers_to_shared_memory(self._loader)
            has_workers = plan.needs_workers and self.num_workers
            fetcher = DataLoader(
                plan.source,
                batch_size=None,
                sampler=self._requests,
                collate_fn=dict,
                generator=torch.Generator(),  # or only its first epoch would use the global one
                pin_memory=plan.needs_workers and self.pin_memory,
                **{name: getattr(self, name) for name in WORKER_SETTINGS if has_workers},
            )
            self._iterator, self._pipeline_repr = (plan, fetcher), pipeline_repr
        return self._iterator

    def __iter__(self) -> Iterator[Batch]:
        seeds = np.random.default_rng([np.random.randint(2**31), get_rank()])
        generator = torch.Generator(self._device).manual_seed(int(seeds.integers(2**31)))
        plan, fetcher = self.prepare_data()
        self._requests[:] = zip(self.batch_sampler, seeds.integers(2**31, size=len(self)).tolist())
        for batch in map(Batch, fetcher):
            for key, value in batch.items():
                if isinstance(value, torch.Tensor):
                    batch[key] = move_to_device(value, self._device)
            if isinstance(plan.source, StackedSource):
                for augment in plan.augmentations:
                    batch['inputs'] = augment(batch['inputs'], generator)
                batch['inputs'] = batch['inputs'].permute(0, 3, 1, 2)
            yield batch
