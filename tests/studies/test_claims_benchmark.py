import argparse
from copy import deepcopy

import pytest
import torch

from fgreg_plugin.nn.sps import MidBranch
from tools.benchmarks import claims
from tools.benchmarks.claims.runs import CachedMidBranch
from tools.benchmarks.claims.tables import format_acad_table, format_sps_table


def test_cached_mid_branch_matches_mid_branch_and_its_gradient():
    reference, feature_map = MidBranch(6, 3), torch.randn(4, 6, 5, 3)
    cached = deepcopy(reference)
    cached.__class__ = CachedMidBranch
    outputs = [branch.fc(branch.compute_features(feature_map)) for branch in (cached, reference)]
    torch.testing.assert_close(*outputs)
    sum(output.square().sum() for output in outputs).backward()
    for actual, expected in zip(cached.parameters(), reference.parameters()):
        torch.testing.assert_close(actual.grad, expected.grad)


def test_tables_show_each_branch_and_attack_beside_its_published_value():
    def make_runs(**accuracies):
        return [{'curve': [{k: v + offset for k, v in accuracies.items()}]} for offset in (0, 2)]

    results = dict(
        plain=make_runs(top1=50),
        mbaseline=make_runs(mid=10, fusion=51),
        sps=make_runs(mid=80, fusion=90),
    )
    assert dict(format_sps_table('cub20', results).rows[1:]) == {
        'H-baseline': '51.00 ± 1.41 [85.15]',
        'M-baseline': '11.00 ± 1.41‡ [82.87]',
        'SPS': '81.00 ± 1.41† [87.29]',
        'H-baseline + M-baseline': '52.00 ± 1.41 [87.32]',
        'H-baseline + SPS': '91.00 ± 1.41† [88.42]',
    }
    attacks = {'paper-fgsm': 1, 'paper-pgd': 2, 'paper-jsma': 3, 'rho_adv': 4, 'reliable': 5}
    run = {f'robustness/{name}': value for name, value in attacks.items()}
    run |= {'curve': [{'top1': 90}], 'robustness/masking_flags': 0, 'is_trusted': False}
    table = format_acad_table('fmnist', dict.fromkeys(claims.ACAD_METHODS, (run,)))
    assert table.rows[-1][:4] == ['ACAD', '90.00 [94.32]', '1.00 [51.43]', '2.00 [25.38]']
    assert table.rows[-1][-2] == '5.00' and 'in doubt' in table.caption


def test_benchmark_trains_every_head_and_reuses_finished_runs(tmp_path, capsys, monkeypatch):
    labels = torch.arange(2).repeat(16)
    signs = 2.0 * labels[:, None] - 1
    stages = signs[..., None, None] + 0.1 * torch.rand(32, 8, 2, 2), signs + torch.rand(32, 512)
    (tmp_path / 'toy').mkdir()
    torch.save([(*stages, labels)] * 2, tmp_path / 'toy' / 'features.pt')
    parser = argparse.ArgumentParser()
    claims.add_arguments(parser)
    options = '--photographs toy --seeds 1 --epoch-factor 0.25 --work-dir'
    args = parser.parse_args([*options.split(), str(tmp_path)])
    claims.run(args)
    report = capsys.readouterr().out.partition('###')[2]
    assert report.count('| 100.00 |') == 5 + 5

    monkeypatch.setattr(claims, 'execute_run', lambda *_: pytest.fail('trained again'))
    claims.run(args)
    assert capsys.readouterr().out.partition('###')[2] == report
