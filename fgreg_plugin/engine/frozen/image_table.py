"""The images of a run on the user's data, with their groups and folds."""

from typing import Any, NamedTuple

import numpy as np

from ...datasets import LabelledImages
from ...datasets.common import Sample
from ...datasets.groups import FOLD_COUNT, assign_folds, merge_groups, read_group_keys
from ...datasets.saved_split import SplitRecord, get_image_id
from ..provenance import list_labelled_datasets

GIVEN_FOLD = FOLD_COUNT  # validation images outside the training data, on which no model trains


class ImageTable(NamedTuple):
    """The training images, followed by the other validation images.

    Attributes:
        scenes: The number of each image's group of near duplicates.
        groups: The same, merged by background and by the label file's groups. None spans two folds.
        folds: Fold 0 holds the validation images among the training ones; `GIVEN_FOLD` the others.
        is_unseen: False for an image that the initial weights were trained on.
    """

    samples: list[Sample]
    classes: tuple[str, ...]
    digests: list[str]
    labels: np.ndarray
    scenes: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    is_validation: np.ndarray
    is_unseen: np.ndarray


def _list_samples(dataset: LabelledImages) -> list[Sample]:
    """Return the samples that remain after options such as `indices`."""
    paths = {dataset.get_data_info(index)['img_path'] for index in range(len(dataset))}
    return [sample for sample in dataset.samples if sample.path in paths]


def _read_records(dataset: LabelledImages) -> list[SplitRecord]:
    """Return the record of each of those samples: the split's, or else one without a scene."""
    drawn = dataset.saved.records
    return [
        drawn[name] if name in drawn and drawn[name].digest == record.digest else record
        for name, record in dataset.saved.inspect(_list_samples(dataset)).items()
    ]


def build_image_table(runner: Any) -> ImageTable:
    """Collect the images of a runner whose training data is one `LabelledImages`."""
    (dataset,) = list_labelled_datasets(runner.train_dataloader.dataset)
    val_datasets = list_labelled_datasets(runner.val_loop and runner.val_dataloader.dataset)
    val_samples = [sample for item in val_datasets for sample in _list_samples(item)]
    train_samples = _list_samples(dataset)
    train_paths = {sample.path for sample in train_samples}
    samples = train_samples + [sample for sample in val_samples if sample.path not in train_paths]
    records = _read_records(dataset) + [
        record
        for item in val_datasets
        for sample, record in zip(_list_samples(item), _read_records(item))
        if sample.path not in train_paths
    ]
    label_by_name = dataset.class_to_idx
    labels = np.array([label_by_name[sample.label] for sample in samples])
    scene_keys = [record.scene or record.digest for record in records]
    groups = merge_groups(scene_keys, read_group_keys(samples, dataset.group_column))

    val_paths = {sample.path for sample in val_samples}
    is_validation = np.array([sample.path in val_paths for sample in samples])
    is_given = np.arange(len(samples)) >= len(train_samples)
    is_drawn = np.array([record.split == 'val' for record in records]) | is_validation
    folds = np.full(len(samples), GIVEN_FOLD)
    folds[~is_given] = assign_folds(groups[~is_given], labels[~is_given], is_drawn[~is_given])
    images = [get_image_id(sample.name, record) for sample, record in zip(samples, records)]
    history = runner.provenance.history
    return ImageTable(
        samples,
        tuple(dataset.CLASSES),
        [record.digest for record in records],
        labels,
        merge_groups([record.duplicate_key for record in records]),
        groups,
        folds,
        is_validation,
        ~np.array(history.mark_trained(images)) if history else np.ones(len(samples), bool),
    )
