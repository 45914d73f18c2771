"""Finds images that show one scene: copies, re-encodings, crops and the frames of a burst.

Only pixels are compared, so the groups do not depend on the backbone. Learnt features would also
join different photographs of one fine-grained class.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from tqdm import tqdm

from ..images.decoding import decode_image
from ..images.image_files import THREADS

THUMBNAIL_SIDE, COARSE_SIDE = 48, 8
NEIGHBOR_COUNT = 3  # a longer burst is still joined, as a chain
MIN_COARSE_CORRELATION = 0.7
# Frames of one photograph score over 0.8, and two moths or leaves on one background up to 0.6.
MIN_DETAIL_CORRELATION = 0.7
MAX_COLOR_DIFFERENCE = 0.05  # in the mean chromaticity of aligned pixels
MIN_OVERLAP = 0.6
ALIGNMENT_STEPS = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3)
SEARCH_BLOCK_ELEMENTS = 2**24
# Drawings and images from a fixed rig all look alike, and would give one group for each class.
DOMINANT_FRACTION, MAX_DOMINATED_FRACTION = 2 / 3, 0.25


def label_components(count: int, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """Number the connected components of `count` items, which `pairs` of indices join."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and only training needs it

    rows, columns = np.array(list(pairs), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def pair_equal_keys(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Pair each index with the first one that has its key. An empty key has no partner."""
    first_indices: dict[Hashable, int] = {}
    return [(first_indices.setdefault(key, i), i) for i, key in enumerate(keys) if key != '']


def _read_thumbnail(path: str, loader: Mapping | None) -> np.ndarray | None:
    image = decode_image(path, loader, min_side=2 * THUMBNAIL_SIDE)
    if min(image.shape[:2]) < THUMBNAIL_SIDE:  # too little detail to tell a copy from a lookalike
        return None
    return cv2.resize(image, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    rows = rows - rows.mean(-1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-6)


def _find_candidates(thumbnails: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    coarse = [cv2.resize(t, (COARSE_SIDE,) * 2, interpolation=cv2.INTER_AREA) for t in thumbnails]
    vectors = _normalize_rows(np.stack(coarse).mean(-1, np.float32).reshape(len(coarse), -1))
    block_size, pairs = max(SEARCH_BLOCK_ELEMENTS // len(vectors), 1), set[tuple[int, int]]()
    for start in range(0, len(vectors), block_size):
        correlations = vectors[start : start + block_size] @ vectors.T
        rows = np.arange(len(correlations))
        correlations[rows, rows + start] = -1
        for _ in range(NEIGHBOR_COUNT):
            columns = correlations.argmax(1)
            is_close = correlations[rows, columns] > MIN_COARSE_CORRELATION
            ends = np.sort([rows[is_close] + start, columns[is_close]], axis=0)
            pairs.update(zip(*ends.tolist()))
            correlations[rows, columns] = -1
    return sorted(pairs)


def _extract_detail(gray: np.ndarray) -> np.ndarray:
    """Band-pass an image and equalize its contrast, or a strong outline would outweigh the rest."""
    band = cv2.GaussianBlur(gray, (0, 0), 0.7) - cv2.GaussianBlur(gray, (0, 0), 1.5)
    return band / np.sqrt(cv2.GaussianBlur(band * band, (0, 0), 2) + 1)


def _compare_thumbnails(first: np.ndarray, second: np.ndarray) -> float:
    """Align two thumbnails, and return the correlation of their detail; 0 if colours differ."""
    colors = [thumbnail.astype(np.float32) for thumbnail in (first, second)]
    grays, warp = [color.mean(2) for color in colors], np.eye(2, 3, dtype=np.float32)
    try:
        cv2.findTransformECC(*grays, warp, cv2.MOTION_AFFINE, ALIGNMENT_STEPS, None, 5)  # type: ignore[call-overload]
    except cv2.error:  # the alignment diverged, or an image is flat
        return 0
    options: dict = dict(
        M=warp, dsize=first.shape[:2], flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    )
    overlap = cv2.warpAffine(np.ones_like(grays[0]), **options) > 0.999
    if overlap.mean() < MIN_OVERLAP:
        return 0
    colors[1] = cv2.warpAffine(colors[1], borderMode=cv2.BORDER_REPLICATE, **options).clip(0)
    first_color, second_color = (c[overlap] / (c[overlap].mean() + 1e-6) for c in colors)
    difference = first_color - second_color
    if np.abs(difference - difference.mean(1, keepdims=True)).mean() > MAX_COLOR_DIFFERENCE:
        return 0
    details = _normalize_rows(np.stack([_extract_detail(c.mean(2))[overlap] for c in colors]))
    return float(details[0] @ details[1])


def find_similar_pairs(paths: Sequence[str], loader: Mapping | None) -> list[tuple[int, int]]:
    """Return pairs of indices of near duplicates, enough to connect each group.

    `loader` is the config of the `LoadImageFromFile` that decodes the images.
    """
    options: dict = dict(desc='Finding near duplicates', disable=None, leave=False, delay=1)
    with ThreadPoolExecutor(THREADS) as pool:
        results = pool.map(lambda path: _read_thumbnail(path, loader), paths)
        decoded = tqdm(results, total=len(paths), **options)
        thumbnails = {index: image for index, image in enumerate(decoded) if image is not None}
        if not (indices := [*thumbnails]):
            return []
        pairs = [(indices[i], indices[j]) for i, j in _find_candidates([*thumbnails.values()])]
        values = pool.map(lambda pair: _compare_thumbnails(*(thumbnails[i] for i in pair)), pairs)
        correlations = tqdm(values, total=len(pairs), **options)
        return [pair for value, pair in zip(correlations, pairs) if value > MIN_DETAIL_CORRELATION]


def are_classes_dominated(groups: Sequence[Hashable], labels: Sequence[Hashable]) -> bool:
    """Return whether many images are in a group that holds most of their class."""
    class_sizes = Counter(labels)
    dominated_count = sum(
        count
        for (_, label), count in Counter(zip(groups, labels)).items()
        if count > max(DOMINANT_FRACTION * class_sizes[label], 1)
    )
    return dominated_count > MAX_DOMINATED_FRACTION * len(labels)


def find_backgrounds(groups: Sequence[int], labels: Sequence[Hashable]) -> set[int]:
    """Return the groups that are a fixed camera's view of several classes, and so not a burst.

    A burst has the odd wrong label. In these a minority label recurs, or its class mostly
    appears as a minority, as animals do among a camera trap's empty frames.
    """
    counts = Counter(zip(groups, labels))
    majorities = {group: label for (group, label), _ in reversed(counts.most_common())}
    minorities = {key: count for key, count in counts.items() if key[1] != majorities[key[0]]}
    outvoted = Counter[Hashable]()
    for (_, label), count in minorities.items():
        outvoted[label] += count
    class_sizes = Counter(labels)
    return {
        group
        for (group, label), count in minorities.items()
        if count > 1 or outvoted[label] > max(class_sizes[label] / 2, 1)
    }
