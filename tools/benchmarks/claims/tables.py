"""Formats the runs' results as Markdown tables, with the papers' figures in brackets."""

from collections.abc import Iterator
from itertools import product
from statistics import fmean

from mmengine.config import Config

from fgreg_plugin.report.study_tables import FormattedTable, format_cell, render_markdown
from fgreg_plugin.studies.plan import METRIC_SPECS
from fgreg_plugin.studies.summary import Cell
from fgreg_plugin.training.config_files import CONFIG_DIR

from .runs import ACAD_METHODS

Results = dict[str, list[dict]]  # each method's result for each seed
# The paper's setting that is closest to a dataset, by the start of the dataset's name.
PAPER_SETTINGS = {'fmnist': 'r18_fmnist', 'cub': 'r50_cub', 'cars': 'r50_cars'}
ACAD_METRICS = ('accuracy', 'fgsm', 'pgd', 'jsma', 'rho_adv', 'reliable', 'masking')
# Each row's run and branch. The backbone is frozen, so the high branch is the plain model.
SPS_ROWS = {
    'plain': ('plain', 'top1'),
    'mbaseline': ('mbaseline', 'mid'),
    'sps': ('sps', 'mid'),
    'mbaseline_fused': ('mbaseline', 'fusion'),
    'sps_fused': ('sps', 'fusion'),
}
LEGEND = (
    "Mean ± standard deviation over seeds. † above, ‡ below the first row (Welch's t-test, "
    'p < 0.05). In brackets: published for the full dataset and a larger network.'
)


def read_study(name: str) -> Config:
    return Config.fromfile(CONFIG_DIR / 'studies' / f'{name}.py')


def get_published(study: Config, dataset: str, method: str, metric: str) -> float | None:
    setting = next((v for key, v in PAPER_SETTINGS.items() if dataset.startswith(key)), None)
    for table in study.tables.values():
        values = dict(zip(product(table.figures, table.settings), table.rows.get(method, ())))
        if (metric, setting) in values:
            return values[metric, setting]
    return None


def get_values(runs: list[dict], metric: str, branch: str = 'top1') -> list[float]:
    if metric == 'accuracy':
        return [run['curve'][-1][branch] for run in runs]
    return [run[METRIC_SPECS[metric].key] for run in runs]


def format_acad_table(dataset: str, results: Results) -> FormattedTable:
    study, is_attacked = read_study('acad'), 'is_trusted' in results['plain'][0]
    metrics = ACAD_METRICS if is_attacked else ACAD_METRICS[:1]
    rows = [['Method', *(METRIC_SPECS[metric].heading for metric in metrics)]]
    for method in ACAD_METHODS:
        rows.append([study.methods[method].label])
        for metric in metrics:
            is_tested = method != 'plain' and METRIC_SPECS[metric].has_t_test
            baseline = get_values(results['plain'], metric) if is_tested else ()
            published = get_published(study, dataset, method, metric)
            cell = Cell(get_values(results[method], metric), baseline, published)
            rows[-1].append(format_cell(cell, metric))
    doubted = [m for m in ACAD_METHODS if any(r.get('is_trusted') is False for r in results[m])]
    caption = f'Masking checks put the reliable figure of {doubted} in doubt.' if doubted else ''
    return FormattedTable(f'ACAD: {dataset}', rows, caption)


def format_sps_table(dataset: str, results: Results) -> FormattedTable:
    study, rows = read_study('sps'), [['Method', 'Accuracy']]
    for method, (run_name, branch) in SPS_ROWS.items():
        baseline = get_values(results['plain'], 'accuracy') if method != 'plain' else ()
        published = get_published(study, dataset, method, 'accuracy')
        cell = Cell(get_values(results[run_name], 'accuracy', branch), baseline, published)
        rows.append([study.methods[method].label, format_cell(cell, 'accuracy')])
    return FormattedTable(f'SPS: {dataset}', rows, '')


def format_convergence_table(dataset: str, results: Results) -> FormattedTable:
    """Tabulate the mean curves. For SPS, they are the mid branch's."""
    epochs = [point['epoch'] for point in results['plain'][0]['curve']]
    rows = [['Run', *(f'Epoch {epoch}' for epoch in epochs), 'Training accuracy']]
    for method, runs in results.items():
        loss, branch = ('loss', 'top1') if method in ACAD_METHODS else ('loss_mid', 'mid')
        cells = [
            f'{fmean(p[loss] for p in points):.3f} / {fmean(p[branch] for p in points):.1f}'
            for points in zip(*(run['curve'] for run in runs))
        ]
        fitted = fmean(run['training_accuracy'][branch] for run in runs)
        rows.append([method, *cells, f'{fitted:.1f}'])
    caption = "Training loss / test accuracy. SPS's loss is the sum over three swaps."
    return FormattedTable(f'Convergence: {dataset}', rows, caption)


def format_report(results: dict[str, Results]) -> str:
    def iterate_tables() -> Iterator[FormattedTable]:
        for dataset, by_method in results.items():
            yield format_acad_table(dataset, by_method)
            if 'sps' in by_method:
                yield format_sps_table(dataset, by_method)
            yield format_convergence_table(dataset, by_method)

    return '\n'.join([*map(render_markdown, iterate_tables()), LEGEND])
