#!/usr/bin/env python
"""Measures a feature beside its peers, in one run, on the same model and data."""

import argparse

import torch
from benchmarks import (
    adversarial_speed,
    attacks,
    claims,
    confidence,
    features,
    gradcam_speed,
    head_accuracy,
    onnx_agreement,
    own_data,
    predict_speed,
    train_speed,
)
from mmengine.device import get_device

BENCHMARKS = {
    'train': train_speed,
    'adversarial': adversarial_speed,
    'predict': predict_speed,
    'confidence': confidence,
    'onnx': onnx_agreement,
    'attacks': attacks,
    'gradcam': gradcam_speed,
    'features': features,
    'heads': head_accuracy,
    'own-data': own_data,
    'claims': claims,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest='benchmark', required=True)
    for name, benchmark in BENCHMARKS.items():
        summary = benchmark.__doc__
        benchmark.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args()
    print(f'torch {torch.__version__} on {get_device()}, {torch.get_num_threads()} threads')
    BENCHMARKS[args.benchmark].run(args)


if __name__ == '__main__':
    main()
