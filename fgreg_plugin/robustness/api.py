"""The entry points: `evaluate_robustness`, and the `Robustness` metric for a Runner."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from mmengine import dist
from mmengine.logging import print_log
from mmengine.model import BaseModel, is_model_wrapper
from mmpretrain.registry import METRICS
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ..engine.extension_points import ModelBoundMetric
from ..errors import UsageError, get_first_line
from ..models import PixelModel
from .config import RobustnessConfig
from .evaluator import RobustnessEvaluator
from .records import RobustnessReport

CHUNK_SIZE = 64


def _to_tensor(values: Any, requirement: str) -> Tensor:
    try:
        if isinstance(values, list | tuple):
            return torch.stack([torch.as_tensor(value) for value in values]).detach()
        return torch.as_tensor(values).detach()
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f'{requirement}: {get_first_line(error)}') from error


def _validate_batch(images: Any, labels: Any) -> tuple[Tensor, list[int]]:
    images = _to_tensor(images, '`images` must be an array, or a list of equally sized ones')
    labels = _to_tensor(labels, '`labels` must be class indices, not names')
    if images.ndim != 4:
        raise UsageError(f'`images` must have shape (N, C, H, W), got {tuple(images.shape)}.')
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise UsageError(
            f'`labels` must be {len(images)} integers, one per image, '
            f'got {labels.dtype} of shape {tuple(labels.shape)}.'
        )
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    # Resizing can overshoot by a rounding error.
    if not ((images >= -1e-5) & (images <= 1 + 1e-5)).all():
        raise UsageError(
            f'`images` must lie in [0, 1], got {images.min():.3g} to {images.max():.3g}. '
            'Put normalization inside the model, so that `eps` is in pixel units.'
        )
    return images.clamp(0, 1), labels.long().tolist()


def _iterate_batches(model: nn.Module, data: Iterable) -> Iterator[tuple[Any, Any]]:
    for batch in data:
        if isinstance(model, PixelModel) and isinstance(batch, dict):  # from MMPretrain's loader
            labels = torch.cat([sample.gt_label for sample in batch['data_samples']])
            yield model.convert_pipeline_output(torch.stack(list(batch['inputs']))), labels
        elif isinstance(batch, Sequence) and len(batch) >= 2:
            yield batch[0], batch[1]
        else:
            raise UsageError('Pass images and labels, or a loader of (images, labels) batches.')


def _get_loader_size(loader: Any) -> int | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_size is None or not isinstance(loader.sampler, Sized):
        return None
    return min(len(loader.sampler), len(loader) * loader.batch_size)


def evaluate_robustness(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    eps: Any = None,
    protocol: str | Sequence[str] = 'reliable',
    transfer_from: nn.Module | None = None,
    normalization: tuple[Sequence[float], Sequence[float]] | None = None,
    resume_dir: str | Path | None = None,
    **settings: Any,
) -> RobustnessReport:
    """Measure a classifier's accuracy under attack. The model itself is not modified.

    Args:
        model: A module from images in [0, 1] to logits, or an MMPretrain classifier.
        images: An array (N, C, H, W) in [0, 1] or of uint8; or a loader of (images, labels).
        labels: N class indices, unless `images` is a loader.
        eps: The radius in pixel units, such as '8/255' or 0.03; or several.
        protocol: 'reliable', 'paper', 'autoattack', 'corruptions', 'blackbox', or several.
        transfer_from: Another such model, from which attacks are transferred.
        normalization: The (means, stds) inside the model, for the paper's z-score units.
        resume_dir: A directory for per-image results, from which a second call resumes.
        **settings: `norm`, `attacks`, `checks`, `max_images`, `batch_size`, `seed`, `bf16` and
            `paper_setup`, as `RobustnessConfig` describes them.

    Returns:
        A record with `clean_accuracy` and the reliable `robust_accuracy`, both in percent. If
        a masking check puts the latter in doubt, `trusted` is False and a RuntimeWarning says why.
    """
    config = RobustnessConfig(eps=eps, protocol=protocol, **settings)
    model = _to_pixel_model(model)
    if labels is None:
        total, data = _get_loader_size(images), images
    elif len(images) != len(labels):
        raise UsageError(f'There are {len(images)} images but {len(labels)} labels.')
    else:
        total = len(images)
        chunks = (slice(start, start + CHUNK_SIZE) for start in range(0, total, CHUNK_SIZE))
        data = ((images[chunk], labels[chunk]) for chunk in chunks)

    evaluator, image_count = None, 0
    for batch in _iterate_batches(model, data):
        x, y = _validate_batch(*batch)
        evaluator = evaluator or RobustnessEvaluator(
            model,
            x,
            config,
            total=total,
            source=None if transfer_from is None else _to_pixel_model(transfer_from),
            normalization=normalization,
            resume_dir=resume_dir,
        )
        for index, (image, label) in enumerate(zip(x, y), image_count):
            evaluator.add_image(image, label, index)
        image_count += len(x)
        if total is None and config.max_images and image_count >= config.max_images:
            break
    if evaluator is None:
        raise UsageError('There are no images to evaluate.')
    report = evaluator.create_report(evaluator.collect_results())
    if report.trusted is False:
        warnings.warn(report.verdict, RuntimeWarning, stacklevel=2)
    return report


def _to_pixel_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f'`model` must be a torch.nn.Module, got {type(model).__name__}.')
    model = model.module if is_model_wrapper(model) else model
    return PixelModel(model) if isinstance(model, BaseModel) else model


@METRICS.register_module()
class Robustness(ModelBoundMetric):
    """Measures accuracy under attack, without changing the model or the RNG state.

    It logs `robustness/reliable` and `robustness/NAME` for the first eps, `robustness/NAME@EPS`
    for further ones, and the masking checks' verdict. `robustness/untrusted` is 1 if a check puts
    the reliable accuracy in doubt.

    Args:
        resume_dir: A directory for per-image results, from which a second run resumes.
        **settings: `eps`, `norm`, `protocol`, `attacks` and the others of `RobustnessConfig`.

    Attributes:
        report: The full report of the last evaluation.
        transfer_from: A `PixelModel` from which to transfer attacks, if one is assigned.
    """

    default_prefix = 'robustness'

    def __init__(
        self, prefix: str | None = None, resume_dir: str | Path | None = None, **settings: Any
    ) -> None:
        super().__init__(prefix=prefix)
        self.settings, self.resume_dir = RobustnessConfig(**settings), resume_dir
        self.report: RobustnessReport | None = None
        self.transfer_from: PixelModel | None = None
        self._classifier: nn.Module | None = None
        self._evaluator: RobustnessEvaluator | None = None
        self._total = self._image_count = 0
        self._group: Any = None

    def bind(self, model: nn.Module, dataset_size: int) -> None:
        """Receive the model from `RuntimeInfoHook`, since MMEngine does not pass it to metrics."""
        if not hasattr(model, 'backbone'):
            raise UsageError(f'Robustness needs an ImageClassifier, got {type(model).__name__}.')
        self._classifier, self._total = model, dataset_size
        self._evaluator, self._image_count = None, 0
        if dist.is_distributed() and self._group is None:
            # The shards can finish hours apart, and the default group times out within minutes.
            self._group = torch.distributed.new_group(backend='gloo', timeout=timedelta(days=7))

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if self._classifier is None:
            raise UsageError(
                'Robustness needs the model: run it under a Runner that has the default '
                'runtime_info hook, or call fgreg_plugin.evaluate_robustness.'
            )
        paths = [sample.get('img_path') for sample in data_samples]
        # A file loader gives BGR, also to a model that does not convert it.
        model = PixelModel(self._classifier, pipeline_gives_bgr=True if paths[0] else None)
        images = [model.convert_pipeline_output(image) for image in data_batch['inputs']]
        rank, world_size = dist.get_dist_info()
        # Built here and not in `bind`, which runs before an EMA hook swaps its weights in.
        self._evaluator = self._evaluator or RobustnessEvaluator(
            model,
            torch.stack([image for image in images[:4] if image.shape == images[0].shape]),
            self.settings,
            total=self._total,
            source=self.transfer_from,
            resume_dir=self.resume_dir,
            shard_count=world_size,
            # Such as Aircraft's `banner_rows_removed` and GTOS's `fold`.
            data_settings={k: v for k, v in (self.dataset_meta or {}).items() if type(v) is int},
        )
        # The sampler assigns images round-robin, and pads beyond the total with repeats.
        indices = range(rank, self._total, world_size)[self._image_count :]
        self._image_count += len(images)
        for image, sample, index, path in zip(images, data_samples, indices, paths):
            self._evaluator.add_image(image, int(sample['gt_label']), index, path)

    def evaluate(self, size: int) -> dict[str, float]:
        evaluator, self._evaluator, self._image_count = self._evaluator, None, 0
        assert evaluator is not None, 'no batch was processed'
        shards = dist.all_gather_object(evaluator.collect_results(), self._group)
        self.report = evaluator.create_report(list(chain.from_iterable(shards)))
        if self.settings.checks and dist.is_main_process():
            level = logging.WARNING if self.report.trusted is False else logging.INFO
            print_log(self.report.verdict, 'current', level)
        return {f'{self.prefix}/{k}': v for k, v in self.compute_metrics([self.report]).items()}

    def compute_metrics(self, results: list[RobustnessReport]) -> dict[str, float]:
        (report,) = results
        metrics: dict[str, float] = {'images': report.num_images}
        for result in report.figures:
            metrics[result.name if result.ball == report.ball else result.key] = result.accuracy
        if report.rho_adv and report.rho_adv.mean is not None:
            metrics['rho_adv'] = report.rho_adv.mean
        if self.settings.checks:
            metrics['masking_flags'] = len(report.flagged)
            metrics['untrusted'] = int(report.trusted is False)
        return metrics
