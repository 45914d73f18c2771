"""Prints what a run finds in a user's own data: its classes and splits, accuracy and faults."""

from collections import Counter

from ..datasets.common import Sample
from ..datasets.groups import read_group_keys
from ..datasets.saved_split import SPLIT_FILE
from ..engine.frozen import is_frozen_fit
from ..errors import escape_text, format_examples
from ..images.image_files import RESERVED
from ..training.assessment import Assessment
from ..training.own_data import CONFIG_FILE, PreparedData
from .terminal import print_table

MAX_ROWS = 50


def _print_group_summary(samples: list[Sample], column: str) -> None:
    keys, name = read_group_keys(samples, column), escape_text(repr(column))
    trained = {key for key, sample in zip(keys, samples) if sample.split == 'train'} - {''}
    missing = f' {keys.count(""):,} images have none.' * ('' in keys)
    print(f'The estimate holds out the images with the same {name} together.{missing}')
    if count := sum(key in trained for key, s in zip(keys, samples) if s.split != 'train'):
        print(
            f"{count:,} images of the data's own validation and test splits share their {name} "
            'with training images, so figures on those splits may be too high.'
        )


def print_data_summary(prepared: PreparedData) -> None:
    experiment, (samples, classes, skipped_paths), records, earlier_records, _ = prepared
    config = experiment.config
    counts = Counter((sample.label, records[sample.name].split) for sample in samples)
    totals = Counter(record.split for record in records.values())
    splits = [split for split in ('train', 'val', 'test') if totals[split]]
    print(f'Found {len(samples):,} readable images in {len(classes):,} classes.')
    rows = [[name, *(str(counts[name, split]) for split in splits)] for name in classes[:MAX_ROWS]]
    if len(classes) > MAX_ROWS:
        rows.append([f'and {len(classes) - MAX_ROWS:,} more'])
    rows.append(['All', *(str(totals[split]) for split in splits)])
    print_table(['Class', *splits], rows, numeric=(1, 2, 3))

    if not totals['val'] and any(record.split == 'val' for record in earlier_records.values()):
        print(
            f"The validation images in the run's {SPLIT_FILE} are gone, so there is no validation. "
            'To draw new ones, train in another work directory.'
        )
    elif not totals['val']:
        print('No class has an image to spare, so there is no validation.')
    elif not any(sample.split == 'val' for sample in samples):
        print(
            'The data has no validation split, so one was drawn from each class.'
            + ' The final model trains on it too.' * is_frozen_fit(config)
        )
    if group_column := config.train_dataloader.dataset.get('group_column'):
        _print_group_summary(samples, group_column)
    if any(split.has_lookalikes for split in experiment.splits.values()):
        print(
            'The images of each class are so alike that only exact copies count as duplicates. If '
            'they are frames of a few videos, the estimate is too high without a group column.'
        )
    trained = {record.duplicate_key for record in records.values() if record.split == 'train'}
    held_out = (sample for sample in samples if records[sample.name].split != 'train')
    copies = [sample.path for sample in held_out if records[sample.name].duplicate_key in trained]
    lists = {f'Skipped {reason}': paths for reason, paths in skipped_paths.items()}
    labels = {sample.label for sample in samples}
    absent = [name for name in classes if name not in labels]
    lists['Known classes without images, which the model will partly forget'] = absent
    lists['Duplicates of training images, excluded from validation and tests'] = copies
    for title, paths in lists.items():
        if paths:
            listing = format_examples(paths, limit=MAX_ROWS if RESERVED in title else 3)
            print(f'{title}: {len(paths):,} ({escape_text(listing)})')
    recipe, is_pretrained = config.made_with, config.model.backbone.get('pretrained')
    print(
        f'Method {recipe.method}, {recipe.backbone} ({"" if is_pretrained else "NOT "}pretrained) '
        f'at {recipe.size} px, {"frozen" if is_frozen_fit(config) else "fine-tuned"}, '
        f'{config.train_cfg.max_epochs} epochs. '
        f'The config is {escape_text(config.work_dir)}/{CONFIG_FILE}',
        flush=True,
    )


def _format_interval(value: float, low: float, high: float) -> str:
    return f'{value:.1f} ({low:.1f} to {high:.1f})'


def print_assessment(assessment: Assessment) -> None:
    """Print the estimated accuracy beside the probe's, and the audit's counts."""
    rows = [
        (
            title,
            _format_interval(estimate.accuracy, *estimate.accuracy_interval),
            _format_interval(estimate.balanced_accuracy, *estimate.balanced_accuracy_interval),
        )
        for name, title in (('model', 'This model'), ('probe', 'Linear probe'))
        if (estimate := assessment.estimates.get(name))
    ]
    if rows:
        print(
            f'\nEstimated from {assessment.image_count:,} held-out images in '
            f'{assessment.group_count:,} groups, with 95% intervals:'
        )
        print_table(['', 'Accuracy (%)', 'Balanced accuracy (%)'], rows, numeric=(1, 2))
    if names := assessment.unscored_classes:
        listing = escape_text(format_examples(names))
        print(f'No estimate for the classes of which no separate group was held out: {listing}')
    counts = Counter(finding.issue_type for finding in assessment.findings)
    listing = ', '.join(f'{count:,} {issue_type}' for issue_type, count in counts.items())
    print(
        f'The audit suspects: {listing}. See audit.html.' if counts else 'The audit found nothing.'
    )
