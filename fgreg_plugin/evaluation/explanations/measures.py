"""Measures over a dataset: how many regions a model relies on, and the quality of its maps."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ...attacks.ball import create_image_generator
from ...datasets import read_image
from ...datasets.annotation_files import read_id_table
from ...errors import DataError
from ...explain import Explanation, Regions
from ...explain.saliency import DELETED_FRACTIONS, compute_cell_centers, delete_cells, rank_cells
from .explained_model import ExplainedModel

SPLIT_OF_MEASURE = {'regions': 'train', 'deletion': 'test', 'boxes': 'test'}
SCORE_FRACTIONS = tuple(percent / 100 for percent in range(1, 100))

Box = tuple[float, ...]
NamedValues = Iterator[tuple[str, Any]]


class Estimate(NamedTuple):
    """The mean over images of a number or a curve, and the half-width of its 95% interval."""

    mean: Any
    margin: Any
    image_count: int


def _estimate_mean(values: list[np.ndarray]) -> Estimate:
    count, mean = len(values), np.mean(values, 0).tolist()
    if count == 1:
        return Estimate(mean, None, count)
    from scipy.special import stdtrit  # slow to import

    margin = stdtrit(count - 1, 0.975) * np.std(values, 0, ddof=1) / math.sqrt(count)  # Student's t
    return Estimate(mean, margin.tolist(), count)


def read_boxes(root: Path, dataset: Any = ()) -> dict[Path, Box]:
    """Map each image file to its (x, y, width, height) in pixels. `root` has CUB's layout."""
    if not all((root / name).is_file() for name in ('bounding_boxes.txt', 'images.txt')):
        raise DataError(f"Measuring boxes needs CUB's bounding_boxes.txt and images.txt in {root}.")
    box_lines = read_id_table(root / 'bounding_boxes.txt')
    boxes: dict[Path, Box] = {}
    for image_id, (image_path, location) in read_id_table(root / 'images.txt').items():
        if image_id not in box_lines:
            raise DataError(f'{location}: id {image_id} is not in bounding_boxes.txt.')
        text, location = box_lines[image_id]
        try:
            box = tuple(map(float, text.split()))
        except ValueError:
            box = ()
        if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) <= 0:
            raise DataError(f'{location}: expected x, y, width and height, got {text!r}.')
        boxes[(root / 'images' / image_path.replace('\\', '/')).resolve()] = box
    for index in range(len(dataset)):
        if (path := Path(dataset.get_data_info(index).get('img_path', '')).resolve()) not in boxes:
            raise DataError(f'{path} has no box in {root}.')
    return boxes


def _count_regions(regions: Regions) -> NamedValues:
    """Yield the counts of SPS's Figs. 1 and 4, which are undefined unless the score is positive."""
    yield 'regions/total', regions.evidence.numel()
    yield 'regions/left_out', 100.0 * (regions.logits[0] <= 0)
    if regions.logits[0] > 0:
        for name, positive_only in (('needed', False), ('needed_positive', True)):
            fractions = torch.tensor(SCORE_FRACTIONS)
            curve = regions.count_required(fractions, positive_only=positive_only)[0]
            yield f'regions/{name}/curve', curve
            yield f'regions/{name}', curve[-1]


def _get_saliency_maps(explanation: Explanation) -> dict[str, Tensor]:
    regions = {'sps': explanation.regions.evidence[0]} if explanation.regions else {}
    return {'grad_cam': explanation.grad_cam_cells[0], **regions}


def _measure_deletion(
    explained: ExplainedModel, image: Tensor, explanation: Explanation, generator: torch.Generator
) -> NamedValues:
    """Yield deletion curves. The random one uses the same grid, as finer cells do more damage."""
    for name, saliency in _get_saliency_maps(explanation).items():
        areas = {}
        for order, cells in (('salient', saliency), ('random', torch.zeros_like(saliency))):
            images = delete_cells(image, rank_cells(cells, generator))
            scores = explained.explainer.compute_logits(images).softmax(1)
            curve = 100 * scores[:, int(explanation.classes[0])]
            areas[order] = torch.trapezoid(curve, curve.new_tensor(DELETED_FRACTIONS))
            yield f'deletion/{name}/{order}/curve', curve
            yield f'deletion/{name}/{order}', areas[order]
        yield f'deletion/{name}/gain', areas['random'] - areas['salient']


def _measure_box_hits(
    explained: ExplainedModel, path: str, box: Box, explanation: Explanation, top_k: int
) -> NamedValues:
    height, width = read_image(path).shape[:2]
    for name, saliency in _get_saliency_maps(explanation).items():
        centers = compute_cell_centers(explained.get_transform(height, width), *saliency.shape)
        offsets = centers * (width, height) - box[:2]
        is_inside = ((offsets >= 0) & (offsets <= box[2:])).all(1)
        order = saliency.flatten().argsort(descending=True, stable=True).cpu().numpy()
        yield f'boxes/{name}/best', 100 * is_inside[order[0]].mean()
        yield f'boxes/{name}/top_k', 100 * is_inside[order[:top_k]].mean()
        yield f'boxes/{name}/chance', 100 * is_inside.mean()


def compute_measures(
    explained_models: Sequence[ExplainedModel],
    datasets: dict[str, Any],
    measures: Collection[str],
    *,
    boxes: dict[Path, Box],
    top_k: int,
    max_images: int | None,
    seed: int,
) -> list[dict[str, Estimate]]:
    """Return each model's estimates for the true class, with test preprocessing on either split."""

    def measure_image(explained: ExplainedModel, split: str, index: int) -> NamedValues:
        info, preprocess = datasets[split].get_data_info(index), explained.model.preprocessing
        path = info.get('img_path')
        pixels = preprocess.preprocess_array(info['img']) if 'img' in info else preprocess(path)
        images = explained.make_batch(pixels)
        explanation = explained.explainer(images, int(info['gt_label']))
        if split == 'train' and explanation.regions:
            yield from _count_regions(explanation.regions)
        if split == 'test' and 'deletion' in measures:
            generator = create_image_generator(index, seed)
            yield from _measure_deletion(explained, images[0], explanation, generator)
        if split == 'test' and 'boxes' in measures:
            box = boxes[Path(path).resolve()]
            yield from _measure_box_hits(explained, path, box, explanation, top_k)

    values: list[dict[str, list]] = [defaultdict(list) for _ in explained_models]
    for split, dataset in datasets.items():
        size = len(dataset)
        indices = sorted(random.Random(seed).sample(range(size), min(max_images or size, size)))
        for index in tqdm(indices, f'Measuring ({split})', leave=False, disable=None):
            for explained, model_values in zip(explained_models, values):
                for key, value in measure_image(explained, split, index):
                    model_values[key].append(torch.as_tensor(value).cpu().double().numpy())
    return [{key: _estimate_mean(model[key]) for key in model} for model in values]
