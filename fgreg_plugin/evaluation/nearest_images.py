"""Finds the training images that are nearest to given images, as files to show."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import torch

from ..datasets.common import Sample
from ..datasets.dataset_index import read_dataset_index
from ..datasets.image_identity import DataRecord, compute_name_digest
from ..errors import DataError
from ..files import compute_digest
from ..inference import TrainedModel
from ..models.pixel_model import extract_features
from ..optimization.frozen_model import get_model_device
from ..runtime.calibration import Calibration
from .error_analysis import Outcome

OVERALL_COUNT = 3
SAME_LABEL_COUNT = 2


class TrainingImage(NamedTuple):
    name: str  # the path within the training data
    label: int
    file: str | None  # None if it was moved, changed or deleted


class NearestImages(NamedTuple):
    """The training images nearest to one image: of any class, and others of its own label."""

    overall: list[TrainingImage]
    same_label: list[TrainingImage]


class NearestImageFinder:
    """Searches the references of `calibration` that `record` lists as trained on.

    Their files are looked up in the configs `datasets`. A file counts only if it has a recorded
    digest, since other data may reuse its name.
    """

    def __init__(
        self, calibration: Calibration, record: DataRecord, datasets: Iterable[Mapping]
    ) -> None:
        self._calibration, self._held_out_digests = calibration, record.held_out
        self._trained_digests = {image.digest for image in record.trained}
        self._name_digests = {image.name_digest for image in record.trained}
        self._samples_by_file_name = defaultdict[str, list[Sample]](list)
        labelled = [dataset for dataset in datasets if 'LabelledImages' in str(dataset['type'])]
        for source in {(dataset['data_root'], dataset.get('image_dir')) for dataset in labelled}:
            with suppress(DataError):
                for sample in read_dataset_index(*source).samples:
                    self._samples_by_file_name[os.path.basename(sample.name)].append(sample)

    def _locate_reference(self, index: int) -> TrainingImage | None:
        """Return a reference with its file, or None if it is a validation image."""
        name, label = self._calibration.names[index], int(self._calibration.labels[index])
        files_by_digest = {}
        for sample in self._samples_by_file_name[os.path.basename(name)]:
            if f'/{sample.name}'.endswith(f'/{name}'):  # an absolute name is stored as its end
                with suppress(OSError):
                    files_by_digest[compute_digest(sample.path)[:16]] = sample.path
        if digests := files_by_digest.keys() & self._trained_digests:
            return TrainingImage(name, label, files_by_digest[min(digests)])
        is_held_out = not self._held_out_digests.isdisjoint(files_by_digest)
        if is_held_out or compute_name_digest(name) not in self._name_digests:
            return None
        return TrainingImage(name, label, None)

    def find_images(self, model: TrainedModel, outcome: Outcome) -> NearestImages:
        """Return the nearest training images of an outcome that has a file."""
        image = model.preprocess(str(outcome.path)).to(get_model_device(model, torch.device('cpu')))
        indices = self._calibration.find_nearest(extract_features(model, image[None])[0])
        remaining = iter(indices)
        overall = [*islice(filter(None, map(self._locate_reference, remaining)), OVERALL_COUNT)]
        others = (index for index in remaining if self._calibration.labels[index] == outcome.label)
        same_label = islice(filter(None, map(self._locate_reference, others)), SAME_LABEL_COUNT)
        return NearestImages(overall, [*same_label])
