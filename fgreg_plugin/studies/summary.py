"""Computes a table's statistics over seeds from the stored results of its runs."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from ..errors import format_examples
from .plan import ATTACK_METRICS, METRIC_SPECS, Table, TableEntry
from .run import VERSION, Run

SIGNIFICANCE_LEVEL = 0.05


class Cell(NamedTuple):
    """One metric of one method: its value for each seed, and the baseline's values."""

    values: Sequence[float]
    baseline: Sequence[float] = ()
    published: float | None = None
    trusted: bool = True  # False if the masking checks doubt a run's robust accuracy

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def p_value(self) -> float | None:
        """Welch's two-sided p-value; None without two seeds on each side and some variance."""
        if self.std is None or len(self.baseline) < 2 or not (self.std or stdev(self.baseline)):
            return None
        from scipy.stats import ttest_ind  # which would add a second to every command

        with warnings.catch_warnings(action='ignore', category=RuntimeWarning):  # zero variance
            return float(ttest_ind(self.values, self.baseline, equal_var=False).pvalue)

    @property
    def significant_sign(self) -> int:
        """1 if the mean is significantly above the baseline's, -1 if below, and otherwise 0."""
        if (p_value := self.p_value) is None or p_value >= SIGNIFICANCE_LEVEL:
            return 0
        return 1 if fmean(self.values) > fmean(self.baseline) else -1


class Summary(NamedTuple):
    """A table's `cells` by (setting, method, metric), and `notes` on how they were measured."""

    table: Table
    cells: dict[tuple[str, str, str], Cell]
    notes: list[str]


def _get_values(entry: TableEntry, results: list[dict], metric: str) -> list[float]:
    spec = METRIC_SPECS[metric]
    key = f'accuracy/{entry.branch}' if metric == 'accuracy' and entry.branch else spec.key
    return [result[key] / spec.unit for result in results if result.get(key) is not None]


def _get_conditions(results: list[dict], metric: str) -> set[tuple]:
    """Return the distinct (image count, attack budget) pairs under which `metric` was measured."""
    prefix = 'robustness/' if metric in ATTACK_METRICS else ''
    pairs = {(result.get(f'{prefix}images'), result.get(f'{prefix}budget')) for result in results}
    return pairs - {(None, None)}


def _make_notes(results: dict[Run, dict], metrics: list[str], prefix: str) -> Iterator[str]:
    names_by_versions = defaultdict(list)
    for run, result in results.items():
        if 'accuracy' in metrics and run.last_epochs > 1:
            yield f'Accuracy is the mean of the last {run.last_epochs} epochs.'
        if 'robustness/images' in result and {'pgd', 'reliable'} & set(metrics):
            attacks = 'PGD and ' if 'robustness/paper-pgd' in result else ''
            yield (
                f'{prefix}{result["robustness/images"]} test images were attacked, '
                f'by {attacks}the reliable protocol at {result["robustness/budget"]}.'
            )
        if result.get('robustness/is_in_doubt') and 'reliable' in metrics:
            yield f'Masking checks put the reliable figure of {run} in doubt.'
        if (versions := run.read_versions()) not in ([], [VERSION]):
            names_by_versions[', then '.join(versions)].append(str(run))
    for versions_text, names in names_by_versions.items():
        yield f'Made by version {versions_text}: {format_examples(names, "; ")}.'
    if failed := [str(run) for run in results if run.get_state() == 'failed']:
        yield f'Failed: {"; ".join(failed)}.'
    if unfinished_count := sum(not run.is_finished for run in results):
        yield f'{prefix}{unfinished_count} of {len(results)} runs are unfinished.'


def summarize_table(table: Table) -> Summary:
    cells, notes = {}, []
    for setting, rows in table.entries.items():
        prefix, first = f'{setting}: ' if setting else '', next(iter(rows))
        runs = {run.directory: run for entry in rows.values() for run in entry.runs}
        stored = {directory: run.read_results() for directory, run in runs.items()}
        baseline_results = [stored[run.directory] for run in rows[first].runs]
        for method, entry in rows.items():
            results = [stored[run.directory] for run in entry.runs]
            for metric in table.metrics:
                values, baseline = _get_values(entry, results, metric), []
                if values and METRIC_SPECS[metric].has_t_test:
                    if len(_get_conditions(baseline_results + results, metric)) > 1:
                        notes.append(
                            f'{prefix}Not comparable with the first row, since the number of test '
                            f'images or the radius differs: {method}.'
                        )
                    elif method != first:
                        baseline = _get_values(rows[first], baseline_results, metric)
                # A result on a subset of the paper's test set is not shown beside the paper's.
                is_full = all(n == entry.test_images for n, _ in _get_conditions(results, metric))
                published = entry.published.get(metric) if is_full else None
                is_doubted = metric == 'reliable' and any(
                    r.get('robustness/is_in_doubt') for r in results
                )
                cells[setting, method, metric] = Cell(values, baseline, published, not is_doubted)
        notes += _make_notes(dict(zip(runs.values(), stored.values())), table.metrics, prefix)
    return Summary(table, cells, list(dict.fromkeys(notes)))
