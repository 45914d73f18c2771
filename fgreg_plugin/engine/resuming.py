"""Corrects what MMEngine restores on resuming: the step count, schedule, data and validation."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count, islice
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

VALIDATED_KEY = 'last_validated_iter'  # a key that starts with 'val' would be logged as a metric
LOADER_OPTIONS = ('num_workers', 'collate_fn', 'pin_memory', 'worker_init_fn', 'prefetch_factor')


class _ResumedBatches:
    """The batches from index `start` on. MMEngine's iterator would decode all earlier ones."""

    def __init__(self, loader: Any, start: int) -> None:
        def generate_indices() -> Iterator[list[int]]:
            for epoch in count():
                getattr(loader.batch_sampler.sampler, 'set_epoch', int)(epoch)
                yield from loader.batch_sampler

        options = {name: getattr(loader, name) for name in LOADER_OPTIONS}
        indices = islice(generate_indices(), start, None)
        self._batches = iter(DataLoader(loader.dataset, batch_sampler=indices, **options))
        self._skip_count = start

    def skip_iter(self, batch_count: int) -> None:
        self._skip_count = 0  # the onedl fork skips through this method, upstream through `next`

    def __next__(self) -> Any:
        self._skip_count -= 1
        return None if self._skip_count >= 0 else next(self._batches)


def restore_data_position(loop: Any) -> None:
    """Make a resumed loop's step count and data agree.

    A loop by epochs resumes at an epoch's start, where the saved count is wrong if it was saved
    in mid-epoch, or with another batch size or number of processes.
    """
    if isinstance(loop, EpochBasedTrainLoop):
        loop._iter = loop.epoch * len(loop.dataloader)
    elif type(loop) is IterBasedTrainLoop and loop.iter:
        skips_batches = not getattr(loop, 'fast_forward_on_resume', False)
        if skips_batches and hasattr(loop.dataloader.batch_sampler, 'sampler'):
            loop.dataloader_iterator = _ResumedBatches(loop.dataloader, loop.iter)


@contextmanager
def follow_configured_schedule(runner: Runner) -> Iterator[None]:
    """Replay the config's schedule up to the resumed step, unless the restored one equals it."""
    schedulers = runner.param_schedulers
    can_replay = isinstance(schedulers, list) and all(
        hasattr(scheduler, 'state_dict') and not getattr(scheduler, 'need_val_args', False)
        for scheduler in schedulers
    )
    if not can_replay:
        yield
        return
    states = [deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = [group.copy() for group in runner.optim_wrapper.param_groups]
    yield
    # A best checkpoint holds no schedule, which would then start again.
    is_synchronized = all(
        scheduler._global_step == (runner.epoch if scheduler.by_epoch else runner.iter)
        for scheduler in schedulers
    )
    if is_synchronized and all(
        scheduler.end == old['end'] for scheduler, old in zip(schedulers, states)
    ):
        return

    runner.logger.info('The schedule continues as in the config, not as in the checkpoint.')
    for scheduler, state in zip(schedulers, states):
        scheduler.load_state_dict(state)
    for group, configured in zip(runner.optim_wrapper.param_groups, groups):
        group.update(configured)
    steps_per_epoch = len(runner.train_dataloader)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of')  # with no optimiser step before it
        for step in range(1, runner.iter + 1):
            for scheduler in schedulers:
                if not scheduler.by_epoch or step % steps_per_epoch == 0:
                    scheduler.step()


class MissedValidationHook(Hook):
    """Repeats the validation that came after the checkpoint which a run resumes from.

    MMEngine saves first and validates then. So a resumed run would not know that epoch's score,
    and a worse model could become the best one.
    """

    priority = 'LOWEST'  # every other hook is ready by then

    def before_val(self, runner: Any) -> None:
        if runner.is_training:
            runner.message_hub.update_info(VALIDATED_KEY, runner.iter)

    def before_train(self, runner: Any) -> None:
        loop = runner.train_loop
        if isinstance(loop, EpochBasedTrainLoop):
            now, end = loop.epoch, loop.max_epochs
        elif isinstance(loop, IterBasedTrainLoop):
            now, end = loop.iter, loop.max_iters
        else:
            return
        loop._decide_current_val_interval()
        was_due = now >= max(loop.val_begin, 1) and (now % loop.val_interval == 0 or now == end)
        if (
            was_due
            and runner.val_loop
            and runner.message_hub.get_info(VALIDATED_KEY) != runner.iter
        ):
            runner.val_loop.run()
