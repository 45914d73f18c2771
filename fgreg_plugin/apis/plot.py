"""`plot_training`: the curves of a training run."""

from pathlib import Path
from typing import NamedTuple

from ..engine.diagnostics.history import History, read_history
from ..engine.process_state import isolate_call
from ..files import STANDALONE, check_output_path, write_output
from ..training.config_files import PathLike


class TrainingPlot(NamedTuple):
    path: Path
    history: History


@isolate_call
def plot_training(work_dir: PathLike, output_path: PathLike | None = None) -> TrainingPlot:
    """Plot a run's loss, accuracy and diagnostics to a .png, .svg or .pdf file.

    Example:
        >>> path, history = plot_training('work_dirs/birds')  # work_dirs/birds/curves.png
        >>> print(history.validation['accuracy/top1'])  # by epoch
    """
    from ..report.training_plot import render_training_plot  # matplotlib is slow to import

    if output_path:  # at the default path, `write_output` archives a file that is not its own
        check_output_path(Path(output_path), 'output_path', ('.png', '.svg', '.pdf'))
    path = Path(output_path or Path(work_dir, 'curves.png'))
    history = read_history(Path(work_dir))
    write_output(path, render_training_plot(history, path.suffix[1:].lower()), STANDALONE)
    return TrainingPlot(path, history)
