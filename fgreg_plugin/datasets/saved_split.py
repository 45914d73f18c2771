"""Draws the validation split, and records it so that no later run draws another."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError, format_examples
from .common import Sample, normalize_name
from .groups import count_group_labels, merge_groups, read_group_keys, select_held_out_groups
from .image_identity import DataRecord, ImageId, compute_name_digest, hash_images
from .near_duplicates import (
    are_classes_dominated,
    find_backgrounds,
    find_similar_pairs,
    label_components,
    pair_equal_keys,
)

SPLIT_FILE = 'split.json'
BACKGROUND = '~'  # precedes the scene of a fixed camera


class SplitRecord(NamedTuple):
    """An image's entry in a split file, which stores these values as a list in this order."""

    split: str
    stamp: str  # size and modification time; an unchanged file is not decoded again
    digest: str
    perceptual_hash: str = ''  # absent in format version 1
    scene: str = ''  # the least digest among the image and its near duplicates, once compared

    @property
    def duplicate_key(self) -> str:
        """Equal for near duplicates, which images that only share a background are not."""
        return self.digest if self.scene.startswith(BACKGROUND) else self.scene or self.digest


def read_split(path: Path) -> dict[str, SplitRecord]:
    """Read a split file as a record for each image name."""
    try:
        pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
        records = {name: SplitRecord(*values) for name, values in pairs}
        if not isinstance(pairs, tuple) or len(records) < len(pairs):
            raise ValueError('not one entry for each image')
        if not {record.split for record in records.values()} <= {'train', 'val', 'test'}:
            raise ValueError('an unknown split')
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f'{path} is damaged, or is not a saved split.') from error
    return {normalize_name(name): record for name, record in records.items()}


def _get_stamp(path: str) -> str:
    with suppress(OSError):  # `hash_images` reports a broken link
        status = os.stat(path)
        return f'{status.st_size}@{status.st_mtime_ns}'
    return ''


class SavedSplit:
    """The split of one run, in memory until its owner writes `serialize()` to a file.

    Args:
        path: The split file to start from, if it exists.
        history: The images of the checkpoint that the run tests, resumes or starts from.

    Attributes:
        unreadable: The error message for each name that `inspect` has skipped.
        has_lookalikes: Whether the images are too alike to tell near duplicates from the rest.
    """

    def __init__(self, path: Path | None = None, history: DataRecord | None = None) -> None:
        self.records = read_split(path) if path and path.is_file() else {}
        self.history = history
        self.unreadable: dict[str, str] = {}
        self.has_lookalikes = False
        self._hashes: dict[tuple[str, str], Any] = {
            (name, r.stamp): r[2:4] for name, r in self.records.items() if r.perceptual_hash
        }
        self._scenes = {r.digest: r.scene for r in self.records.values() if r.scene}

    def __deepcopy__(self, memo: Any) -> 'SavedSplit':
        return self  # MMEngine copies each dataset's config, and all must share this object

    def serialize(self) -> bytes:
        lines = (f'{json.dumps(name)}: {json.dumps(r)}' for name, r in self.records.items())
        return ('{\n' + ',\n'.join(lines) + '\n}\n').encode()

    def get_data_record(
        self, names: Sequence[str] | None = None, trained_names: Sequence[str] | None = None
    ) -> DataRecord:
        """Return the record of a model that has trained on this split, or on its `names`.

        `trained_names` replaces the training split. Near duplicates of it count as trained on.
        """
        records = self.records if names is None else {name: self.records[name] for name in names}
        if trained_names is None:
            trained_names = [name for name, record in records.items() if record.split == 'train']
        scenes = {records[name].duplicate_key for name in trained_names}
        digests = {records[name].digest for name in trained_names}
        trained = {*trained_names} | {
            name
            for name, r in records.items()
            if r.duplicate_key in scenes and r.digest not in digests
        }
        return DataRecord(
            frozenset(get_image_id(name, records[name]) for name in trained),
            frozenset(r.digest for name, r in records.items() if name not in trained),
        )

    def _fetch_hashes(self, samples: Sequence[Sample]) -> dict[tuple[str, str], Any]:
        """Map each image's name and stamp to its two hashes, or to an error message."""
        paths = {(sample.name, _get_stamp(sample.path)): sample.path for sample in samples}
        missing = {key: path for key, path in paths.items() if key not in self._hashes}
        self._hashes.update(zip(missing, hash_images([*missing.values()])))
        return {key: self._hashes[key] for key in paths}

    def inspect(
        self, samples: Sequence[Sample], skip_unreadable: bool = False
    ) -> dict[str, SplitRecord]:
        """Return each image's hashes, with the split that the data gives it."""
        hashes = self._fetch_hashes(samples)
        errors = {name: value for (name, _), value in hashes.items() if isinstance(value, str)}
        # So many failures are a fault of the whole dataset, such as an unsupported format.
        if errors and (not skip_unreadable or 2 * len(errors) > len(samples)):
            listing = format_examples([*errors.values()], '\n  ', 20)
            raise DataError(
                f'{len(errors):,} of the images must be repaired or removed:\n  {listing}'
            )
        self.unreadable |= errors
        return {
            name: SplitRecord(sample.split, stamp, *hashes[name, stamp])
            for (name, stamp), sample in zip(hashes, samples)
            if name not in errors
        }

    def list_digests(self, samples: Sequence[Sample]) -> list[str]:
        """Return the digest of each readable image."""
        hashes = self._fetch_hashes(samples).values()
        return [value[0] for value in hashes if not isinstance(value, str)]

    def draw(
        self,
        samples: Sequence[Sample],
        seed: int,
        loader: Mapping | None = None,
        group_column: str | None = None,
    ) -> dict[str, SplitRecord]:
        """Check the images, and return their records, with a validation split if they lack one.

        Near duplicates, as `loader` decodes them, stay on one side of that split. So do the images
        that share a value in `group_column`.
        """
        group_keys = read_group_keys(samples, group_column)
        records = self.inspect(samples)
        images = [get_image_id(*item) for item in records.items()]
        known = self.get_data_record()
        if not any(known.mark_trained(images)) and known.held_out.isdisjoint(
            i.digest for i in images
        ):
            self.records = {}  # of other data, which has only its names in common with this
        if any(image.digest not in self._scenes for image in images):
            self._find_scenes(samples, [image.digest for image in images], loader)
        records = {name: r._replace(scene=self._scenes[r.digest]) for name, r in records.items()}
        if not any(sample.split == 'val' for sample in samples):
            groups = merge_groups([record.scene for record in records.values()], group_keys)
            group_by_name = {s.name: int(g) for s, g in zip(samples, groups) if s.split == 'train'}
            sides = {
                (group_by_name[n], r.split) for n, r in self.records.items() if n in group_by_name
            }
            if group_column and not self.history and len(sides) > len(dict(sides)):
                self.records = {}  # drawn without this column
            selected = self._select_validation_groups(samples, records, group_by_name, seed)
            for name in (name for name, group in group_by_name.items() if group in selected):
                records[name] = records[name]._replace(split='val')
        return records

    def _find_scenes(
        self, samples: Sequence[Sample], digests: list[str], loader: Mapping | None
    ) -> None:
        copies = pair_equal_keys(digests)
        originals = [index for first, index in copies if first == index]
        similar = find_similar_pairs([samples[index].path for index in originals], loader)
        pairs = [(originals[first], originals[second]) for first, second in similar]
        components = label_components(len(samples), copies + pairs).tolist()
        labels = [samples[index].label for index in originals]
        groups = [components[index] for index in originals]
        self.has_lookalikes = are_classes_dominated(groups, labels)
        backgrounds = find_backgrounds(groups, labels)
        least_digests = dict(sorted(zip(components, digests), reverse=True))
        for component, digest in zip(components, digests):
            scene = BACKGROUND * (component in backgrounds) + least_digests[component]
            self._scenes[digest] = digest if self.has_lookalikes else scene

    def _select_validation_groups(
        self,
        samples: Sequence[Sample],
        records: dict[str, SplitRecord],
        groups: dict[str, int],
        seed: int,
    ) -> set[int]:
        """Return the groups that were held out before, and a draw for each class with none."""
        history = self.history or DataRecord()
        flags = history.mark_trained([get_image_id(*item) for item in records.items()])
        trained = {groups.get(name) for name, flag in zip(records, flags) if flag}
        known = self.get_data_record().merge(history)
        held_out_digests = known.held_out - {image.digest for image in known.trained}

        def was_held_out(name: str) -> bool:
            if name in self.records:
                return self.records[name].split == 'val'
            return records[name].digest in held_out_digests

        def get_draw_key(sample: Sample) -> bytes:  # by content, so independent of the layout
            return hashlib.sha256(f'{seed}{records[sample.name].digest}'.encode()).digest()

        samples = sorted((sample for sample in samples if sample.name in groups), key=get_draw_key)
        labels = [sample.label for sample in samples]
        counts = count_group_labels((groups[sample.name] for sample in samples), labels)
        earlier = {group for name, group in groups.items() if was_held_out(name)} - trained
        closed = {groups[name] for name in groups.keys() & self.records.keys()} | trained | earlier
        candidates = {group: sizes for group, sizes in counts.items() if group not in closed}
        open_labels = set(labels).difference(*(counts[group] for group in earlier))
        return earlier | select_held_out_groups(candidates, Counter(labels), open_labels)


def fetch_split(dataset: Mapping, splits: dict[str, SavedSplit]) -> SavedSplit:
    """Return the split of a `LabelledImages` config from `splits`, which reads a new one."""
    path = dataset.get('split_file') and Path(dataset['split_file']).expanduser()
    key = str(path or f'\0{dataset["data_root"]}')  # NUL: a split without a file
    splits[key] = splits.get(key) or SavedSplit(path)
    return splits[key]


def get_image_id(name: str, record: SplitRecord) -> ImageId:
    return ImageId(compute_name_digest(name), record.digest, record.perceptual_hash)
