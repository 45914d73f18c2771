"""The arguments of `fgreg`.

They stand outside `fgreg_plugin`, whose import takes seconds, so that help and a mistyped option
are answered at once. The commands themselves are in `fgreg_plugin.cli`.
"""

import argparse
import gc
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import reload
from importlib.util import find_spec, module_from_spec

from .commands import COMMANDS
from .options import Parser

INTERRUPTED = 130
# Options of other training tools, and the settings that they would be here.
TRAINING_SETTINGS = {
    'batch-size': 'train_dataloader.batch_size',
    'lr': 'optim_wrapper.optimizer.lr',
    'workers': 'train_dataloader.num_workers',
}


def _suggest_option(word: str, parser: argparse.ArgumentParser, command: str | None) -> str:
    """Suggest an option. Dashes are ignored, as they would make any two short names alike."""
    name = word.partition('=')[0].lstrip('-')
    if command in ('train', 'compare') and name in TRAINING_SETTINGS:
        return f'. Write --cfg-options {TRAINING_SETTINGS[name]}=VALUE'
    known = {option.lstrip('-'): option for option in parser._option_string_actions}
    matches = get_close_matches(name, known, 1)
    return f'. Did you mean {known[matches[0]]}?' if matches else ''


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse a command line. Exit after help or an invalid option."""
    parser = Parser(
        prog='fgreg',
        description='Train, attack, explain and export fine-grained image classifiers.',
        epilog='To begin, try `fgreg demo`. `fgreg COMMAND --help` has options and examples.',
    )
    commands = parser.add_subparsers(dest='command', title='commands', metavar='COMMAND')
    for name, add_arguments in COMMANDS.items():
        summary, *examples = (line.strip() for line in str(add_arguments.__doc__).splitlines())
        epilog = '\n  '.join(['examples:', *filter(None, examples)])
        add_arguments(commands.add_parser(name, help=summary, description=summary, epilog=epilog))
    args, unknown = parser.parse_known_args(argv)
    command = commands.choices.get(args.command, parser)
    if unknown:
        command.error(
            f'cannot use {unknown[0]}{_suggest_option(unknown[0], command, args.command)}'
        )
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    if 'files' in args:
        files = [*filter(None, [args.config, vars(args).pop('files'), args.checkpoint])]
        if not files:
            command.error('give one checkpoint, before any option that takes several values')
        if len(files) > 2:
            command.error('give one checkpoint, and at most one config')
        args.config, args.checkpoint = [None, *files][-2:]
    args.flags = {a.dest: a.option_strings[0] for a in command._actions if a.option_strings}
    args.flags = dict.fromkeys(('data', 'data_root'), '--data-root') | args.flags
    return args


def _defer_plugin_import() -> None:
    """Make `fgreg_plugin`'s submodules importable, without running its `__init__.py` yet."""
    if 'fgreg_plugin' not in sys.modules and (spec := find_spec('fgreg_plugin')):
        sys.modules[spec.name] = module_from_spec(spec)


def import_plugin() -> None:
    """Run the deferred `fgreg_plugin/__init__.py`, which imports torch and registers every type."""
    if not hasattr(plugin := sys.modules['fgreg_plugin'], '__all__'):
        gc.disable()  # the libraries' objects live to the end, so searching them wastes seconds
        reload(plugin)
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    _defer_plugin_import()
    try:
        from fgreg_plugin.cli import run_command
    except KeyboardInterrupt:
        return INTERRUPTED
    try:
        return run_command(args)
    finally:
        gc.unfreeze()  # or nanobind reports the frozen objects as leaks at exit
