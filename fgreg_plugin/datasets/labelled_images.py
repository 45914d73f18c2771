"""The dataset of a user's own images."""

import logging
import os
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.logging import print_log
from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from ..errors import DataError, format_examples
from ..files import write_atomically
from .common import Sample, check_split
from .dataset_index import read_dataset_index
from .image_identity import USE_ALL_IMAGES, DataRecord
from .saved_split import SPLIT_FILE, SavedSplit, SplitRecord, get_image_id

SPLITS = ('train', 'val', 'trainval', 'test', 'all', 'trained')


@DATASETS.register_module()
class LabelledImages(BaseDataset):
    """Class directories, a label list or a CSV, with one class table for every split.

    Building the training split checks the images of all splits. The validation and test splits
    exclude every image that the model has trained on.

    Args:
        data_root: The directory or the label file.
        split: 'train'; 'val', which is drawn from the training images if the data has none;
            'trainval', the training images with those drawn from them; 'test', which is the data's
            test split, or else its validation split, or else every image that was not trained on;
            'all'; or 'trained', the recorded training images.
        image_dir: Where a label file's paths start. By default, its own directory.
        split_file: Records the split, so that it holds when files are added. `train_model` keeps
            one with each run.
        split_seed: Seeds the choice of validation images.
        group_column: A label file's column, such as 'site'. Images with one value in it stay on
            one side of a drawn split, as near duplicates always do.
        skip_unreadable: Leave out the files that cannot be decoded, with a warning, unless they
            are the majority. Otherwise they are an error.
        saved_split: The runner's split, which it saves itself, in place of `split_file`.
        **kwargs: The options of `BaseDataset`. `classes` sets the order of the labels;
            directories and rows are matched to it by name.

    Attributes:
        samples: The name, path, label and given split of each image.
        all_samples: The same for the images of all splits, readable or not.
        saved: The split, with each image's record.
        excluded_count: How many images of this split were excluded as trained on.
    """

    def __init__(
        self,
        data_root: str,
        split: str = 'train',
        *,
        image_dir: str | None = None,
        split_file: str | None = None,
        split_seed: int = 0,
        group_column: str | None = None,
        skip_unreadable: bool = False,
        saved_split: SavedSplit | None = None,
        **kwargs: Any,
    ) -> None:
        self.split = check_split(split, SPLITS)
        self.image_dir, self.split_seed, self.saved_split = image_dir, split_seed, saved_split
        self.split_file = Path(split_file).expanduser() if split_file else None
        self.group_column, self.skip_unreadable = group_column, skip_unreadable
        first_transform = next(iter(kwargs.get('pipeline') or ()), None)
        self.loader = first_transform if isinstance(first_transform, dict) else None
        self.excluded_count = 0
        self._assigned_names: list[str] = []
        super().__init__(ann_file='', data_root=os.fspath(data_root), **kwargs)

    def load_data_list(self) -> list[dict]:
        samples, classes, _ = read_dataset_index(self.data_root, self.image_dir, self.CLASSES)
        self._metainfo['classes'] = tuple(classes)
        self.saved = self.saved_split or SavedSplit(self.split_file)
        self.all_samples = samples
        if self.skip_unreadable:
            samples = self._remove_unreadable(samples)
        if self.split != 'all':
            samples = self._select_samples(samples, self.saved)
        self.samples = samples
        if not samples:
            reason = 'A class needs two different images to give one to validation'
            if self.excluded_count:
                reason = f'All were trained on. To test them anyway, set {USE_ALL_IMAGES}'
            raise DataError(f'{self.data_root} has no image for the {self.split} split. {reason}.')
        labels = self.class_to_idx
        return [{'img_path': sample.path, 'gt_label': labels[sample.label]} for sample in samples]

    def compute_data_record(self) -> DataRecord:
        """Return the record of a model that trains on this dataset, whatever its `split`."""
        if self._assigned_names:
            return self.saved.get_data_record(self._assigned_names, [s.name for s in self.samples])
        images = (get_image_id(*item) for item in self.saved.inspect(self.samples).items())
        return DataRecord(frozenset(images))

    def compute_split_record(self) -> DataRecord:
        """Return the record of a model that trains on the 'train' split of this dataset's data."""
        return self.saved.get_data_record(self._assigned_names)

    def _remove_unreadable(self, samples: list[Sample]) -> list[Sample]:
        reported_count = len(self.saved.unreadable)
        # A test must not decode all training images, unless the data has no other split.
        is_held_out = self.split == 'test' and any(sample.split != 'train' for sample in samples)
        samples = [sample for sample in samples if not (is_held_out and sample.split == 'train')]
        records = self.saved.inspect(samples, skip_unreadable=True)
        if errors := [*self.saved.unreadable.values()][reported_count:]:
            listing = format_examples(errors, ' ')
            print_log(f'Skipped {len(errors):,} unreadable: {listing}', 'current', logging.WARNING)
        return [sample for sample in samples if sample.name in records]

    def _draw_split(self, samples: list[Sample]) -> dict[str, SplitRecord]:
        return self.saved.draw(samples, self.split_seed, self.loader, self.group_column)

    def _select_samples(self, samples: list[Sample], saved: SavedSplit) -> list[Sample]:
        if self.split in ('train', 'val', 'trainval'):
            return self._select_assigned_samples(samples, saved)
        given = [sample for sample in samples if sample.split == 'test'] or [
            sample for sample in samples if sample.split == 'val'
        ]
        if not (saved.history or saved.records):  # nothing records the run
            if self.split_file is None:
                saved.records = self._draw_split(samples)
            elif not (given and self.split == 'test'):
                raise DataError(
                    f'{self.split_file} is missing, so the held-out images are not known. Put the '
                    f"run's {SPLIT_FILE} beside the checkpoint, or set {USE_ALL_IMAGES}"
                )
        history = saved.history or saved.get_data_record()
        if self.split == 'test':
            return self._filter_trained(given or samples, saved, history)
        return self._filter_trained(samples, saved, history, keep_trained=True)

    def _select_assigned_samples(self, samples: list[Sample], saved: SavedSplit) -> list[Sample]:
        saved.records |= self._draw_split(samples)  # no record is ever removed
        self._assigned_names = [sample.name for sample in samples]
        selected = [sample for sample in samples if saved.records[sample.name].split == self.split]
        if self.split == 'trainval':
            selected = [sample for sample in samples if sample.split == 'train']
        if self.split == 'val':
            record = self.compute_split_record()
            return self._filter_trained(selected, saved, record.merge(saved.history or record))
        if self.split_file and not self.saved_split and is_main_process():
            write_atomically(self.split_file, saved.serialize())
        return selected

    def _filter_trained(
        self,
        samples: list[Sample],
        saved: SavedSplit,
        record: DataRecord,
        keep_trained: bool = False,
    ) -> list[Sample]:
        images = [get_image_id(*item) for item in saved.inspect(samples).items()]
        flags = record.mark_trained(images, strict=self.split == 'test')
        self.excluded_count = 0 if keep_trained else sum(flags)
        return [sample for sample, flag in zip(samples, flags) if flag == keep_trained]
