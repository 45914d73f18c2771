"""`compare_methods`: several configs, or a paper's tables, over several seeds."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..attacks.ball import parse_eps
from ..engine.process_state import isolate_call
from ..errors import MissingFileError, UsageError, check_counts, escape_text
from ..file_prediction import to_list
from ..files import check_output_path
from ..report.study_tables import write_tables
from ..studies.execution import execute_runs
from ..studies.plan import Planner, get_unique_runs
from ..studies.run import Run, compute_fingerprint
from ..studies.summary import Cell, Summary, summarize_table
from ..training.config_files import PathLike


@dataclass(frozen=True)
class ComparisonResult:
    """The outcome of `compare_methods`."""

    runs: list[Run]
    summaries: list[Summary]  # one for each table
    output_directory: Path
    failures: dict[str, str]  # the error of each run that failed

    def get_cell(self, method: str, metric: str = 'accuracy', setting: str = '') -> Cell:
        """Return a row's `values`, `mean`, `std` and `p_value`. Only studies have settings."""
        cells = {key: cell for summary in self.summaries for key, cell in summary.cells.items()}
        return cells[setting, method, metric]


@isolate_call
def compare_methods(
    names: PathLike | Sequence[PathLike],
    *,
    work_dir: PathLike = 'work_dirs/compare',
    output_directory: PathLike | None = None,
    seeds: int | None = None,
    last_epochs: int | None = None,
    robustness: bool = True,
    eps: str | float | None = None,
    protocol: str | None = None,
    max_images: int | None = None,
    reduced: bool = False,
    settings: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
    data_root: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    fast: bool | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    device: str = 'auto',
) -> ComparisonResult:
    """Train, test and attack each method with each seed, and write tables.md, .csv and .tex.

    Finished runs in `work_dir` are reused, and interrupted ones resumed. A failed run does not
    stop the others.

    Args:
        names: Configs, the baseline first; or one study, such as 'sps' or 'acad_table5'.
        output_directory: For the tables; by default in `work_dir`.
        seeds: Use seeds 0 to `seeds` - 1; by default 3, or the study's number.
        last_epochs: Average the accuracy over this many final epochs.
        robustness: Whether to attack. `eps`, `protocol` ('paper' or the faster 'reliable') and
            `max_images` replace the first config's or the study's values.
        reduced: Run a study's small form. `settings` and `methods` select its columns and rows.
        data_root: As for `train_model`, for every config; so are `cfg_options` and `fast`.
        jobs: Runs at a time; by default one for each GPU, or one.
        dry_run: Only plan the runs, and write nothing.
        device: 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.

    Example:
        >>> result = compare_methods(['plain_digits', 'acad_digits'], seeds=2, max_images=50)
        >>> print(result.get_cell('acad_digits', 'reliable').mean)
    """
    check_counts(seeds=seeds, last_epochs=last_epochs, max_images=max_images, jobs=jobs)
    check_output_path(Path(work_dir), 'work_dir')
    check_output_path(Path(output_directory or work_dir), 'output_directory')
    if data_root and not Path(data_root).expanduser().exists():
        raise MissingFileError(f'The data root {data_root} does not exist.')
    if protocol not in (None, 'paper', 'reliable'):
        raise UsageError(f"`protocol` must be 'paper' or 'reliable', got {protocol!r}.")
    # The planner checks the radius against each run's norm.
    attack = dict(eps=eps and parse_eps(eps, 'L2'), protocol=protocol, max_images=max_images)
    overrides = {key: value for key, value in attack.items() if value is not None}
    planner = Planner(
        Path(work_dir),
        data_root,
        dict(cfg_options or {}),
        fast,
        seeds,
        last_epochs,
        overrides if robustness else None,
    )
    sources, methods = [*map(str, to_list(names))], to_list(methods) or None
    tables = planner.plan_tables(sources, reduced, to_list(settings), methods or [])
    runs = get_unique_runs(tables)
    # Named after what is compared, so that one comparison's tables never replace another's.
    key = compute_fingerprint(
        [sources, methods, [[r.directory.parts[-2:], r.robustness] for r in runs]]
    )
    directory = Path(output_directory or Path(work_dir, f'{Path(sources[0]).stem}-{key}'))
    states = Counter(run.get_state() for run in runs)
    print('Runs:', ', '.join(f'{count} {state}' for state, count in states.items()), flush=True)
    summaries, failures = [*map(summarize_table, tables)], {}
    if not dry_run:
        print(escape_text(f'Tables, renewed after each run: {directory}/tables.md, .csv and .tex'))
        write_tables(summaries, directory)
        pending = [run for run in runs if not run.is_finished]
        for number, (run, failure) in enumerate(execute_runs(pending, jobs, device), 1):
            write_tables(summaries := [*map(summarize_table, tables)], directory)
            if failure is not None:
                failures[str(run)] = failure
            outcome = 'finished' if failure is None else f'FAILED: {failure} ({run.error_path})'
            print(escape_text(f'[{number}/{len(pending)}] {run}: {outcome}'), flush=True)
    if doubted := [key[1] for s in summaries for key, cell in s.cells.items() if not cell.trusted]:
        warnings.warn(
            f'Do not trust the reliable figure of {doubted}.', RuntimeWarning, stacklevel=3
        )
    return ComparisonResult(runs, summaries, directory, failures)
