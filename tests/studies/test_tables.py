import csv
import math
import re
from pathlib import Path

import pytest
from scipy.stats import t

from fgreg_launcher import parse_arguments
from fgreg_plugin import compare_methods
from fgreg_plugin.report.study_tables import format_tables, write_tables
from fgreg_plugin.studies.plan import Table, TableEntry, get_unique_runs
from fgreg_plugin.studies.run import Run, write_results
from fgreg_plugin.studies.summary import Cell, Summary, summarize_table
from fgreg_plugin.training.config_files import read_config


def plan_tables(work_dir, command_line):
    options = vars(parse_arguments(['compare', *command_line.split(), '--work-dir', str(work_dir)]))
    del options['command'], options['flags']
    return [summary.table for summary in compare_methods(**options | {'dry_run': True}).summaries]


def test_p_value_matches_welch_t_test():
    cell = Cell([5, 6, 7], baseline=[1, 3])
    degrees_of_freedom = (1 / 3 + 2 / 2) ** 2 / ((1 / 3) ** 2 / 2 + (2 / 2) ** 2 / 1)
    assert cell.p_value == pytest.approx(2 * t.sf(4 / math.sqrt(1 / 3 + 2 / 2), degrees_of_freedom))
    assert (cell.mean, cell.std, cell.significant_sign) == (6, 1, 0)
    assert [Cell([5, 5.1], [other, other + 0.1]).significant_sign for other in (1, 9)] == [1, -1]
    assert Cell([5], [1, 2]).p_value is Cell([5, 5], [1, 1]).p_value is None


def test_t_test_requires_equal_image_count_and_budget(tmp_path):
    rows = {}
    for name, accuracy, images, budget in (
        ('base', 10, 50, 'Linf 0.1'),
        ('equal', 90, 50, 'Linf 0.1'),
        ('fewer', 90, 40, 'Linf 0.1'),
        ('weaker', 90, 50, 'Linf 0.01'),
    ):
        runs = [Run(name, seed, None, tmp_path / f'{name}{seed}', 1, {'eps': 1}) for seed in (0, 1)]
        for run in runs:
            write_results(run.result_path, {'accuracy/top1': accuracy + run.seed, 'images': images})
            attacked = {'reliable': accuracy + run.seed, 'images': images, 'budget': budget}
            write_results(run.robustness_path, {f'robustness/{k}': v for k, v in attacked.items()})
        rows[name] = TableEntry(runs)
    (formatted,) = format_tables(
        [summarize_table(Table('Results', ['accuracy', 'jsma', 'reliable'], {'': rows}))]
    )
    assert formatted.rows[0][2:] == ['Accuracy', 'Reliable']
    marked = [['†' in cell for cell in row[2:]] for row in formatted.rows[1:]]
    assert marked == [[False, False], [True, True], [False, False], [True, False]]
    assert re.findall(r'differs: (\w+)', formatted.caption) == ['fewer', 'weaker']


def test_configs_on_same_images_share_split_file(tmp_path):
    for name, root in (('a', 'birds'), ('b', 'birds'), ('c', 'cars')):
        loader = dict(dataset=dict(type='LabelledImages', data_root=root, pipeline=[]))
        text = f'name = {name!r}\ntrain_dataloader = {loader}\ntest_dataloader = {loader}'
        (tmp_path / f'{name}.py').write_text(text)
    command_line = ' '.join(str(tmp_path / f'{name}.py') for name in 'abc')
    runs = get_unique_runs(plan_tables(tmp_path / 'work', f'{command_line} --seeds 1'))
    a, b, c = (Path(run.cfg.test_dataloader.dataset.split_file) for run in runs)
    assert a == b != c and a.is_relative_to(tmp_path / 'work')


def test_names_are_escaped_in_every_format(tmp_path):
    name = '=a_b|*c*\n& <i>50%'
    cells = {
        ('', 'base', 'accuracy'): Cell([1, 1.1]),
        ('', name, 'accuracy'): Cell([5, 5.2], [1, 1.1], 7),
    }
    table = Table('Results', ['accuracy'], {'': dict.fromkeys(['base', name])})
    write_tables([Summary(table, cells, [])], tmp_path)
    text = {
        kind: (tmp_path / f'tables.{kind}').read_text('utf-8-sig') for kind in ('md', 'tex', 'csv')
    }
    assert r'| =a_b\|\*c\* \& \<i>50% | 2 | 5.10 ± 0.14† [7.00] |' in text['md']
    assert r'=a\_b\textbar{}*c* \& \textless{}i\textgreater{}50\% & 2 & 5.10 $\pm$' in text['tex']
    row = list(csv.DictReader(text['csv'].splitlines(keepends=True)))[1]
    assert (row['method'], row['published'], row['values']) == (f"'{name}", '7', '5 5.2')


@pytest.mark.parametrize(
    ('command_line', 'count'),
    [
        ('acad --seeds 1 --methods plain original adl acad_w acad', 3 * 5 + 4 * 3),
        ('adversarial --reduced', 2 * 4 * 3),
        ('acad --reduced --settings small_fmnist', 4 * 3 + 18 + 9),
        ('acad_table6 --reduced', 4),
        ('sps --seeds 1', 12 * 3 + 5 + 3 + 4 + 2 * 3 + 3),
        ('sps --reduced', 3 * (9 + 3 + 2)),
    ],
)
def test_study_plans_each_run_once(command_line, count, tmp_path):
    runs = get_unique_runs(plan_tables(tmp_path, command_line))
    assert len(runs) == count
    for run in runs:
        if 'small' not in run.name and run.name.startswith(('mbaseline_r', 'sps_star')):
            assert run.cfg.model == read_config(run.name).model
        datasets = [run.cfg[f'{stage}_dataloader'].dataset for stage in ('train', 'test')]
        assert datasets[0].type == datasets[1].type and datasets[1].split != 'train'


@pytest.mark.parametrize(
    ('options', 'images', 'expected'),
    [
        ('', 5794, ['82.00 [87.29]', '84.00 [88.42]']),
        ('--cfg-options train_dataloader.num_workers=0', 5794, ['82.00 [87.29]', '84.00 [88.42]']),
        ('--cfg-options train_cfg.max_epochs=9', 5794, ['82.00', '84.00']),
        ('', 515, ['82.00', '84.00']),
    ],
)
def test_published_value_requires_paper_setting(options, images, expected, tmp_path):
    command_line = f'sps_table3 --seeds 1 --settings r50_cub --methods sps sps_fused {options}'
    (table,) = plan_tables(tmp_path, command_line)
    (run,) = get_unique_runs([table])
    write_results(run.result_path, {'accuracy/mid': 82, 'accuracy/top1': 84, 'images': images})
    (formatted,) = format_tables([summarize_table(table)])
    assert [
        row[2] for row in formatted.rows[1:]
    ] == expected and 'last 5 epochs' in formatted.caption
