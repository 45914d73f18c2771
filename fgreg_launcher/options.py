"""Options that several commands share, so that each has one name, meaning and help."""

import argparse
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation can be another command's option: `--seed 1` is not `--seeds 1`.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f'{self.prog}: error: {message} (see {self.prog} --help)\n')


class _ConfigOptionsAction(argparse.Action):
    """MMEngine's `DictAction`, imported only when it is used."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        from mmengine.config import DictAction

        for value in values:
            try:
                DictAction(self.option_strings, self.dest)(parser, namespace, [value])
            except (ValueError, AssertionError, RecursionError):  # no '=', or stray brackets
                parser.error(f'--cfg-options takes KEY=VALUE with paired brackets, not {value!r}')


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'must be a whole number, at least 1, not {text!r}')
    return int(text)


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f'must be from 0 to 2**32 - 1, not {text!r}')
    return int(text)


SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    '--config': dict(help="a config to use in place of the checkpoint's own"),
    '--data-root': dict(metavar='DIR', help="the dataset's directory, in place of the config's"),
    '--work-dir': dict(metavar='DIR', help='for logs and checkpoints (default: in work_dirs/)'),
    '--cfg-options': dict(
        nargs='+',
        action=_ConfigOptionsAction,
        default={},
        metavar='KEY=VALUE',
        help='override settings of the config, such as train_cfg.max_epochs=5',
    ),
    '--fast': dict(
        action=argparse.BooleanOptionalAction,
        help="use the fast path, or MMPretrain's own loops (default: the config's `fast`)",
    ),
    '--image-dir': dict(
        metavar='DIR', help="where a label file's paths start (default: beside it)"
    ),
    '--device': dict(default='auto', help='auto, cpu, cuda, cuda:N or mps (default: auto)'),
    '--amp': dict(action='store_true', help='use mixed precision'),
    '--max-images': dict(
        type=parse_count, metavar='N', help='use a seeded sample of the images (default: all)'
    ),
    '--batch-size': dict(type=parse_count, metavar='N', help='images at a time'),
    '--seed': dict(type=_parse_seed, metavar='N', help='for all that is random (default: 0)'),
    '--launcher': dict(
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='none',
        help='how the processes of a distributed run were started',
    ),
}


def add_shared(parser: Any, *names: str, **changes: Any) -> None:
    """Add shared options to a parser or an argument group."""
    for name in names:
        parser.add_argument(name, **SHARED_OPTIONS[name] | changes)


def add_run_options(parser: Parser, data_parameter: str) -> None:
    """Add the options of commands that start MMEngine's Runner."""
    group = parser.add_argument_group('the run')
    add_shared(group, '--data-root', dest=data_parameter)
    add_shared(group, '--work-dir', '--cfg-options', '--fast', '--device', '--launcher')
    group.add_argument('--local-rank', '--local_rank', help=argparse.SUPPRESS)


def add_checkpoint(parser: Parser) -> None:
    parser.add_argument('checkpoint', metavar='CHECKPOINT', help="this plugin's, or MMPretrain's")
    add_shared(parser, '--config')


def add_config_and_checkpoint(parser: Parser) -> None:
    """Add both, in the order of MMPretrain's test.py. A single file is the checkpoint."""
    parser.usage = '%(prog)s [CONFIG] CHECKPOINT [options]'
    for name, metavar, help_text in (
        ('files', 'CONFIG', 'the same as --config'),
        ('checkpoint', 'CHECKPOINT', "this plugin's, or MMPretrain's"),
    ):
        # `nargs='?'` would forbid options between the two.
        parser.add_argument(name, metavar=metavar, help=help_text).required = False
    add_shared(parser, '--config')
