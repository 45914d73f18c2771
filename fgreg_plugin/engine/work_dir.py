"""`WorkDir`: the lock, the checkpoints and the saved files of one training run."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import is_main_process

from ..datasets.saved_split import SPLIT_FILE
from ..errors import UsageError
from ..files import TIMESTAMP_FORMAT, archive_file, is_own_output, resolve_path, write_output

LOCK_FILE = '.training.lock'
MODEL_FILE = 'model.pth'
POINTER_FILE = 'last_checkpoint'


def _get_step(checkpoint: Path) -> int:
    match = re.search(r'(?:epoch|iter)_(\d+)', checkpoint.name)
    return int(match[1]) if match else -1


class WorkDir:
    """A work directory. Whatever a run would overwrite in it moves to `before_TIMESTAMP/`."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = resolve_path(path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Reject a directory that another process trains in. The lock ends with its process."""
        with ExitStack() as stack:
            if is_main_process():
                lock = FileLock(self.path.resolve() / LOCK_FILE, is_singleton=True)
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except Timeout as error:
                    raise UsageError(
                        f'Another run is training in {self.path}. Stop it, or use another '
                        '`work_dir`.'
                    ) from error
                for partial_file in self.path.glob('.*.pth.*.partial'):  # left by SIGKILL
                    partial_file.unlink()
            yield

    def create_log_directory(self, timestamp: str) -> str:
        """Create a directory named for this second or the next unused one, and return its name."""
        start = datetime.strptime(timestamp, TIMESTAMP_FORMAT)
        for delay in count():
            name = (start + timedelta(seconds=delay)).strftime(TIMESTAMP_FORMAT)
            with suppress(FileExistsError):
                (self.path / name).mkdir()
                break
        return name

    def owns_config(self, config_file: Path, work_dir_setting: str) -> bool:
        """Return whether a run in this directory, wherever it then was, had that `work_dir`."""
        if is_own_output(config_file):
            return True
        if logged := [path.read_text('utf-8') for path in self.path.glob('*/vis_data/config.py')]:
            return any(f'work_dir = {work_dir_setting!r}' in text for text in logged)
        original = resolve_path(work_dir_setting) / config_file.name  # only files were copied
        is_copy = original.is_file() and original.read_bytes() == config_file.read_bytes()
        return is_copy and self.find_latest_checkpoint() is not None

    def needs_split_copy(self, path: Path) -> bool:
        """Return whether `path` is the split file of a run, which no other run may write."""
        is_in_run = path.parent == self.path or os.path.exists(path.parent / LOCK_FILE)
        return path.name == SPLIT_FILE and is_in_run

    def _list_periodic_checkpoints(self) -> list[Path]:
        return [*self.path.glob('epoch_*.pth'), *self.path.glob('iter_*.pth')]

    def find_latest_checkpoint(self) -> Path | None:
        # MMEngine's pointer holds an absolute path, and may be empty or name a deleted file.
        pointer = self.path / POINTER_FILE
        target = (
            self.path
            / Path(os.fsdecode(pointer.read_bytes()) if pointer.is_file() else '').name.strip()
        )
        if target.is_file():
            return target
        return max(self._list_periodic_checkpoints(), key=_get_step, default=None)

    def find_conflicting_checkpoints(self, resumed_from: Path | None) -> list[Path]:
        """Return the checkpoints that a run could overwrite, other than its own earlier ones."""
        checkpoints = [*self._list_periodic_checkpoints(), *self.path.glob('best_*.pth')]
        if resumed_from is None or resumed_from.resolve().parent != self.path.resolve():
            return checkpoints
        return [path for path in checkpoints if _get_step(path) > _get_step(resumed_from)]

    def archive_checkpoints(self, checkpoints: list[Path], timestamp: str) -> Path:
        """Move `checkpoints` to a new directory, and return it."""
        for path in checkpoints:
            archive = archive_file(path, timestamp).parent
        # A resumed run keeps one such as `best_robust.pth`, which may be of a discarded epoch.
        for path in self.path.glob('best_*.pth'):
            if _get_step(path) < 0:
                shutil.copy2(path, archive)
        if (self.path / SPLIT_FILE).is_file():  # a checkpoint of format version 1 needs it
            shutil.copy2(self.path / SPLIT_FILE, archive)
        (self.path / POINTER_FILE).unlink(missing_ok=True)
        return archive

    def save_file(
        self, name: str, content: bytes, timestamp: str, is_resumed: bool = False
    ) -> Path:
        """Write a file of the run. One that differs is archived, unless this run wrote it."""
        path = self.path / name
        is_different = path.is_file() and path.read_bytes() != content
        if is_different and not (is_resumed and is_own_output(path)):
            archive_file(path, timestamp)
        write_output(path, content)
        return path
