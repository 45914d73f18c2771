"""Writes hooks' scalars, and reads the training history of a work directory."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend

from ...errors import UsageError

PREFIX = 'diagnostics/'
HOOK_SCALARS_FILE = 'hook_scalars.json'

Curves = dict[str, dict[int, float]]


class History(NamedTuple):
    """Each scalar's value by step; in `validation`, by epoch if `is_by_epoch`."""

    training: Curves
    validation: Curves
    is_by_epoch: bool


def log_scalars(runner: Runner, scalars: dict[str, float], step: int) -> None:
    """Send a hook's scalars to every visualizer backend. Call it in the main process.

    The local backend's go to a separate file, because MMPretrain's analyze_logs.py expects every
    record of scalars.json to hold either all training or all validation keys.
    """
    for backend in runner.visualizer._vis_backends.values():
        if not isinstance(backend, LocalVisBackend):
            backend.add_scalars(scalars, step)
            continue
        path = Path(runner.log_dir, 'vis_data', HOOK_SCALARS_FILE)
        path.parent.mkdir(exist_ok=True)
        with path.open('a') as file:
            print(json.dumps({**scalars, 'step': step, 'logged_after': runner.iter}), file=file)


def _is_training(record: dict) -> bool:
    return 'iter' in record or any(name.startswith(PREFIX) for name in record)


def _read_records(path: Path) -> Iterator[tuple[int, dict]]:
    """Yield each record of a file, if it exists, with the training step at which it was logged."""
    step, lines = 0, path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for line_number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            if line.isspace() or not line.endswith(b'\n'):  # the run was killed while writing
                continue
            record = None
        if not isinstance(record, dict) or not isinstance(record.get('step'), int):
            raise UsageError(f"{path}:{line_number}: expected a JSON record with a 'step'.")
        step = record.pop('logged_after', step)
        step = record['step'] if _is_training(record) else step
        yield step, record


def read_history(work_dir: Path) -> History:
    """Read all logs. A resumed or restarted run replaces the records from its first step on."""
    records: list[tuple[int, dict]] = []
    for path in sorted(work_dir.glob('*/vis_data')):  # named by start time
        run = [*_read_records(path / 'scalars.json'), *_read_records(path / HOOK_SCALARS_FILE)]
        if first_step := min((step for step, record in run if _is_training(record)), default=0):
            records = [(step, record) for step, record in records if step < first_step] + run
    if not records:
        raise UsageError(
            f'{work_dir} holds no training log (*/vis_data/scalars.json). Give the work directory '
            'of a run whose visualizer has a LocalVisBackend.'
        )
    training: Curves = defaultdict(dict)
    validation: Curves = defaultdict(dict)
    for _, record in records:
        curves = training if _is_training(record) else validation
        for name, value in record.items():
            if isinstance(value, int | float):
                name = name.removeprefix('train/').removeprefix('val/').removeprefix(PREFIX)
                curves[name][record['step']] = value
    return History(dict(training), dict(validation), 'epoch' in training)
