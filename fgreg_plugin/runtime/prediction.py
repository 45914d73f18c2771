"""From a backend's logits to `Prediction`s: the part of prediction that all backends share."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
from PIL import Image

from ..errors import DataError, UsageError, check_counts, check_finite
from .calibration import DEFAULT_PRECISION, Calibration, check_precision

LARGE_JOB_SIZE = 64  # images: for fewer, preparing a faster model takes longer than it saves

type ImageSource = str | os.PathLike | bytes | Image.Image | np.ndarray
type NamedImage = tuple[str, ImageSource]
# An image's name, with its logits followed by its embedding; or with an error message.
type NamedOutput = tuple[str, np.ndarray | str]


class _PredictionTuple(NamedTuple):
    path: str
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    error: str | None = None


class Prediction(_PredictionTuple):
    """An image's classes and their probabilities, most likely first; or else the `error`.

    It unpacks as `path, labels, scores, error`. The `path` of an image in memory is
    '<image INDEX>'. Two further attributes are None if the checkpoint has no calibration.

    Attributes:
        ood_score: Higher for an image that is unlike the training images.
        status: 'confident', 'uncertain' or 'unknown'.
    """

    ood_score: float | None = None
    status: str | None = None

    def __repr__(self) -> str:
        return f'{super().__repr__()[:-1]}, ood_score={self.ood_score}, status={self.status!r})'


@dataclass(frozen=True)
class PredictionOptions:
    """The validated options of `fgreg_plugin.predict`."""

    top_k: int = 3
    batch_size: int = 16
    precision: float = DEFAULT_PRECISION
    exact: bool = False

    def __post_init__(self) -> None:
        check_counts(top_k=self.top_k, batch_size=self.batch_size)
        check_precision(self.precision)


class Backend(Protocol):
    """A model with its preprocessing, in one runtime.

    Attributes:
        loader: The config of the pipeline's loading transform.
    """

    classes: list[str]
    calibration: Calibration | None
    loader: dict[str, Any]

    def compute_outputs(
        self, images: Iterator[NamedImage], image_count: int | None, options: PredictionOptions
    ) -> Iterator[NamedOutput]:
        """Yield each image's output in order, in bounded memory."""


def iterate_images(images: Any) -> Iterable[ImageSource]:
    """Return an iterable of images as it is, and a single image in a list."""
    if isinstance(images, io.IOBase):  # an open file, which would iterate by lines
        return [images.read()]
    if isinstance(images, np.ndarray):
        is_path_array = images.ndim == 1 and images.dtype.kind in 'OTU'
        return images if images.ndim > 3 or is_path_array else [images]
    is_single = isinstance(images, bytes | bytearray | memoryview | str)
    return [images] if is_single or not isinstance(images, Iterable) else images


def count_images(images: Any) -> int | None:
    """Return the length of an iterable, or None if it has none, as for `tqdm` of a generator."""
    try:
        return len(images)
    except TypeError:
        return None


def convert_for_decoder(image: ImageSource) -> Any:
    """Return an array as a Pillow image, and any other source as it is."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise DataError(
                'An image array must be uint8 of shape (H, W, 3) in RGB, (H, W, 4) or (H, W), '
                f'got {image.dtype} of shape {image.shape}.'
            )
        return Image.fromarray(image)
    if not isinstance(image, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise TypeError(f'Expected a path, bytes, a Pillow image or an array, got {type(image)}.')
    return image


def try_preprocess[T](preprocess: Callable[[Any], T], name: str, image: ImageSource) -> T | str:
    """Return an image's pixels, or the reason why it has none."""
    try:
        return preprocess(image)
    except UsageError as error:
        return str(error)
    except (cv2.error, AssertionError, OSError, ValueError) as error:  # too small to crop, for one
        return f'{name} does not pass the test pipeline: {" ".join(str(error).split())}'


def preprocess_in_memory[T](
    preprocess: Callable[[Any], T], images: Iterable[NamedImage]
) -> Iterator[tuple[str, T | str | None]]:
    """Preprocess all but files, which get None. The caller may reuse a buffer after each image."""
    for name, image in images:
        is_file = isinstance(image, str | os.PathLike)
        yield name, None if is_file else try_preprocess(preprocess, name, image)


def map_in_order[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], max_pending: int
) -> Generator[R, None, None]:
    """Like `pool.map`, but read at most `max_pending` items ahead."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _rank_classes(
    backend: Backend, names: list[str], outputs: np.ndarray, options: PredictionOptions
) -> Iterator[Prediction]:
    logits, embeddings = np.split(outputs, [len(backend.classes)], 1)
    check_finite(top_logits := logits.max(1, keepdims=True))
    scores = np.exp(logits - top_logits)
    scores /= scores.sum(1, keepdims=True)
    # A stable sort settles a tie as `argmax` does in testing.
    ranked = np.argsort(-scores, 1, kind='stable')[:, : options.top_k]
    if backend.calibration:
        ood_scores, statuses = backend.calibration.assess(scores, embeddings, options.precision)
    for index, (name, labels) in enumerate(zip(names, ranked)):
        class_names = tuple(backend.classes[label] for label in labels)
        prediction = Prediction(name, class_names, tuple(scores[index, labels].tolist()))
        if backend.calibration:
            prediction.ood_score, prediction.status = float(ood_scores[index]), statuses[index]
        yield prediction


def generate_predictions(
    backend: Backend, images: Iterable[ImageSource], options: PredictionOptions
) -> Iterator[Prediction]:
    """Yield a prediction for each image, in order."""
    named = (
        (os.fspath(image) if isinstance(image, str | os.PathLike) else f'<image {index}>', image)
        for index, image in enumerate(images)
    )
    image_count = count_images(images)
    for batch in batched(backend.compute_outputs(named, image_count, options), options.batch_size):
        valid = [(name, output) for name, output in batch if not isinstance(output, str)]
        if valid:
            names, outputs = zip(*valid)
            ranked = _rank_classes(backend, list(names), np.stack(outputs), options)
        for name, output in batch:
            yield Prediction(name, error=output) if isinstance(output, str) else next(ranked)
