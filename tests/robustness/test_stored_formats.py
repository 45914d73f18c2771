"""Compares today's files with those in tests/formats/version_1, written by release 443d0f1."""

import csv
import json
import shutil

import torch
from torch import nn

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.report.robustness_files import write_report

from ..helpers import ROOT

STORED = ROOT / 'tests' / 'formats' / 'version_1' / 'robustness'


def create_values(count, start):
    """Return pseudo-random values that are exact in fp32, and so equal on every platform."""
    return (torch.arange(start, start + count) ** 2 * 7919 % 251) / 256


def evaluate_stored_model(resume_dir):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 4))
    with torch.no_grad():
        model[1].weight.copy_(create_values(192, 1).view(4, 48) - 0.5)
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return evaluate_robustness(
        model,
        create_values(8 * 48, 3).view(8, 3, 4, 4),
        [0, 3, 2, 1, 0, 3, 0, 3],
        eps=0.03,
        protocol='paper',
        attacks='fgsm',
        normalization=([0.5] * 3, [0.25] * 3),
        resume_dir=resume_dir,
    )


def collect_keys(value, prefix=''):
    """Return the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in collect_keys(item, prefix)}
    keys = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        keys |= {prefix + key, *collect_keys(item, f'{prefix}{key}.')}
    return keys


def read_files(directory):
    """Return the JSON report, the CSV rows and the cached results."""
    record = json.loads((directory / 'robustness.json').read_text())
    with (directory / 'robustness.csv').open(encoding='utf-8-sig', newline='') as file:
        rows = list(csv.DictReader(file))
    (cache_path,) = (directory / 'progress').iterdir()
    return record, rows, list(map(json.loads, cache_path.read_text().splitlines()))


def test_files_keep_the_keys_and_accuracies_of_version_1(tmp_path):
    report = evaluate_stored_model(tmp_path / 'progress')
    write_report(report, tmp_path, 'abcd', checkpoint='model.pth')
    record, rows, results = read_files(tmp_path)
    expected_record, expected_rows, expected_results = read_files(STORED)
    assert collect_keys(record) >= collect_keys(expected_record)
    assert collect_keys(results) >= collect_keys(expected_results)
    assert list(rows[0]) == list(expected_rows[0])
    for key in ('format_version', 'clean_accuracy', 'robust_accuracy', 'ball'):
        assert record[key] == expected_record[key]
    for group, key in (('figures', 'key'), ('figures', 'accuracy'), ('checks', 'name')):
        assert [x[key] for x in record[group]] == [x[key] for x in expected_record[group]]


def test_results_of_the_weaker_version_1_protocol_are_recomputed(tmp_path):
    shutil.copytree(STORED / 'progress', tmp_path, dirs_exist_ok=True)
    (stored_path,) = tmp_path.iterdir()
    stored_text = stored_path.read_text()
    report = evaluate_stored_model(tmp_path)
    assert 'apgd-ce-short' in stored_text
    assert {image.fooled_by['0.03'] for image in report.images} == {'clean', 'pgd-ce', None}
    assert stored_path.read_text() == stored_text
