"""Trains, tests and attacks runs from their current state, in this process or in workers."""

import io
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from statistics import fmean
from threading import Event, Thread
from typing import Any

import torch
from filelock import FileLock
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.utils import import_modules_from_strings
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from ..engine.process_state import select_device
from ..engine.work_dir import WorkDir
from ..errors import CheckpointError, UsageError, escape_text, get_first_line
from ..files import write_atomically
from ..training.experiment import Experiment
from .run import Run, get_clean_metrics, write_results

PROGRESS_INTERVAL = 15  # seconds
CLOCKS = {'seconds': time.perf_counter, 'cpu_seconds': time.process_time}


class _EpochTimer(Hook):
    """Sum the epochs' durations in the message hub, which checkpoints carry across a resume."""

    def before_train_epoch(self, runner: Runner) -> None:
        self._start_times = {name: clock() for name, clock in CLOCKS.items()}

    def after_train_epoch(self, runner: Runner) -> None:
        hub = runner.message_hub
        for name, clock in CLOCKS.items():
            hub.update_info(name, hub.get_info(name, 0.0) + clock() - self._start_times[name])


@contextmanager
def _open_runner(
    run: Run, activity: str, checkpoint: Path | None, **settings: Any
) -> Iterator[Any]:
    """Yield the run's runner with `settings`, and report the `activity` at intervals on stderr."""
    experiment, start, is_done = Experiment.read(run.cfg), time.monotonic(), Event()
    randomness = dict(run.cfg.get('randomness') or {}, seed=run.seed)
    experiment.update(work_dir=str(run.directory), randomness=randomness, resume=False, **settings)
    if checkpoint:  # not in the saved config, which a resumed run would otherwise archive
        experiment.override(load_from=str(checkpoint), resume=activity == 'training')
    if activity != 'training':
        experiment.keep_stages('test')
    experiment.locate_data(None, run.directory)  # copies a split that belongs to another run

    def report_progress(hub: Any) -> None:
        while not is_done.wait(PROGRESS_INTERVAL):
            step, total = hub.get_info('iter'), hub.get_info('max_iters')
            detail = f', step {step} of {total}' if total else ''
            text = f'{run}: {activity} for {time.monotonic() - start:.0f} s{detail}'
            tqdm.write(escape_text(text), sys.stderr)

    print(escape_text(f'{run}: {activity}'), file=sys.stderr)
    with experiment.open_runner() as runner:
        Thread(target=report_progress, args=(runner.message_hub,), daemon=True).start()
        try:
            yield runner
        finally:
            is_done.set()


def _train(run: Run) -> tuple[dict, int]:
    """Train or resume. Return the durations, and the last epoch, which early stopping lowers."""
    hooks = run.cfg.get('default_hooks') or {}
    saving = {'type': 'CheckpointHook', 'interval': 1, 'max_keep_ckpts': 1}
    saving |= dict(hooks.get('checkpoint') or {}, out_dir=None)
    saving |= dict.fromkeys(('save_last', 'save_optimizer', 'save_param_scheduler'), True)
    if run.last_epochs > 1 or 'EarlyStopping' in str(run.cfg.get('custom_hooks')):
        saving |= {'interval': 1, 'max_keep_ckpts': run.last_epochs}
    latest = WorkDir(run.directory).find_latest_checkpoint()
    hooks = {**hooks, 'checkpoint': saving}
    with _open_runner(run, 'training', latest, default_hooks=hooks) as runner:
        runner.register_hook(_EpochTimer())
        runner.train()
        return {name: runner.message_hub.get_info(name) for name in CLOCKS}, runner.epoch


def _test(run: Run, metrics: list[dict], checkpoint: Path | None = None) -> tuple[dict, Any]:
    """Test a checkpoint, by default the latest, and return the results and the runner."""
    if not (path := checkpoint or WorkDir(run.directory).find_latest_checkpoint()):
        raise CheckpointError(f'{run.directory} has no checkpoint. Delete it to train it again.')
    activity = 'attacking' if metrics[0]['type'] == 'Robustness' else 'testing'
    with _open_runner(run, activity, path, test_evaluator=metrics) as runner:
        return runner.test(), runner


@torch.no_grad()
def _measure_cost(runner: Any) -> dict:
    model, dataset = runner.model.eval(), runner.test_dataloader.dataset
    inputs = model.data_preprocessor({'inputs': dataset[0]['inputs'][None]})['inputs']
    with FlopCounterMode(display=False) as counter:
        model(inputs)
    return {
        'parameters': sum(parameter.numel() for parameter in model.parameters()),
        'multiply_adds': counter.get_total_flops() // 2,
        'images': len(dataset),
    }


def _train_and_test(run: Run) -> None:
    durations, last = _train(run)
    first = max(last - run.last_epochs, 0) + 1
    earlier = [run.directory / f'epoch_{epoch}.pth' for epoch in range(first, last)]
    metrics = get_clean_metrics(run.cfg)
    if not any(metric['type'] in ('Accuracy', 'mmpretrain.Accuracy') for metric in metrics):
        metrics.append({'type': 'Accuracy'})
    epochs = [_test(run, metrics, checkpoint)[0] for checkpoint in earlier]
    results, runner = _test(run, metrics)
    keys = [key for key, value in results.items() if isinstance(value, int | float)]
    means = {key: fmean(epoch[key] for epoch in [*epochs, results]) for key in keys}
    write_results(run.result_path, means | durations | _measure_cost(runner))
    for checkpoint in earlier:
        checkpoint.unlink()


def _attack(run: Run) -> None:
    metric = dict(run.robustness or {}, type='Robustness', resume_dir=f'{run.directory}/attacks')
    _, runner = _test(run, [metric])
    report = runner.test_evaluator.metrics[0].report
    # Reversed, because an attack's first radius is the one in the paper's tables.
    results = {result.name: result.accuracy for result in reversed(report.figures)} | {
        'rho_adv': report.rho_adv and report.rho_adv.mean,
        'images': report.num_images,
        'budget': f'{report.ball.norm} {report.ball.label}',
        'masking_flags': len(report.flagged),
        'is_in_doubt': report.trusted is False,
    }
    write_results(run.robustness_path, {f'robustness/{key}': x for key, x in results.items()})


def _record_failure(run: Run, error: BaseException) -> str:
    """Store the traceback in the run's directory, and return a one-line description."""
    text = ''.join(traceback.format_exception(error))
    write_atomically(run.error_path, text.encode(errors='backslashreplace'))
    prefix = '' if isinstance(error, UsageError) else f'{type(error).__name__}: '
    return prefix + get_first_line(error)


def _execute_run(run: Run) -> str | None:
    """Finish the run, or return why it failed. Its log goes only to its directory."""
    run.directory.mkdir(parents=True, exist_ok=True)
    # Another study may be executing the same run.
    with FileLock(run.directory / '.lock'), redirect_stdout(io.StringIO()):
        run.error_path.unlink(missing_ok=True)
        try:
            # MMEngine imports these when it reads the config, which a worker has not done.
            import_modules_from_strings(**run.cfg.get('custom_imports') or {'imports': []})
            run.record_provenance()
            if not run.result_path.exists():
                _train_and_test(run)
            if not run.is_finished:
                _attack(run)
        except Exception as error:
            return _record_failure(run, error)
    return None


_worker_contexts = ExitStack()  # open for the whole life of a worker process


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _initialize_worker(device: str, thread_count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit on Ctrl-C without a traceback
    Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # the config chooses the loaders' method
    torch.set_num_threads(thread_count)
    _worker_contexts.enter_context(select_device(device))


def execute_runs(
    runs: Sequence[Run], jobs: int | None, device: str = 'auto'
) -> Iterator[tuple[Run, str | None]]:
    """Yield each run as it ends, with its failure if any. `jobs` defaults to the number of GPUs.

    Worker processes are reused, since starting one costs as much as a small run.
    """
    gpu_count = torch.cuda.device_count() if get_device() == 'cuda' and ':' not in device else 0
    if not gpu_count and (jobs or 1) == 1:
        yield from ((run, _execute_run(run)) for run in runs)
        return
    jobs, context = jobs or gpu_count, multiprocessing.get_context('spawn')

    def create_worker(slot: int) -> Any:
        args = (
            f'cuda:{slot % gpu_count}' if gpu_count else device,
            max(torch.get_num_threads() // jobs, 1),
        )
        return ProcessPoolExecutor(1, context, _initialize_worker, args)

    workers = [create_worker(slot) for slot in range(min(jobs, len(runs)))]
    pending, idle_slots = deque(runs), deque(range(len(workers)))
    active: dict[Future, tuple[Run, int]] = {}
    try:
        while pending or active:
            while pending and idle_slots:
                run, slot = pending.popleft(), idle_slots.popleft()
                active[workers[slot].submit(_execute_run, run)] = run, slot
            for future in wait(active, return_when=FIRST_COMPLETED).done:
                run, slot = active.pop(future)
                try:
                    failure = future.result()
                except BrokenProcessPool as error:  # killed, for example when out of memory
                    failure = _record_failure(run, error)
                if failure is not None:  # a CUDA error would fail every later run in that process
                    workers[slot].shutdown()
                    workers[slot] = create_worker(slot)
                idle_slots.append(slot)
                yield run, failure
    finally:
        for _, slot in active.values():  # interrupted: `shutdown` alone would let them finish
            for process in workers[slot]._processes.values():
                process.terminate()
        for worker in workers:
            worker.shutdown(wait=False)
