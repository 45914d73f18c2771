import sys

import pytest

from fgreg_launcher import commands, parse_arguments
from fgreg_plugin.attacks.ball import NORMS
from fgreg_plugin.cli import main
from fgreg_plugin.evaluation.explanations.measures import SPLIT_OF_MEASURE
from fgreg_plugin.models.torch_model import METHODS
from fgreg_plugin.robustness import config as settings

from ..helpers import run


def test_help_imports_no_library():
    script = """if True:
        import sys
        before = set(sys.modules)
        from fgreg_launcher import commands, main
        for command in ('', *commands.COMMANDS):
            try:
                main([*command.split(), '--help'])
            except SystemExit as exit:
                assert exit.code == 0
        new = {name.partition('.')[0] for name in {*sys.modules} - before}
        print(new - sys.stdlib_module_names)
    """
    printed = run(sys.executable, '-c', script)
    assert printed.count('examples:\n  fgreg ') == len(commands.COMMANDS)
    assert printed.endswith("{'fgreg_launcher'}\n")


def test_the_choices_are_the_librarys():
    assert {*commands.METHODS} == {*METHODS}
    assert (commands.NORMS, commands.PROTOCOLS) == (NORMS, settings.PROTOCOLS)
    assert (commands.ATTACKS, commands.PAPER_SETUPS) == (
        settings.SHORT_NAMES,
        settings.PAPER_SETUPS,
    )
    assert tuple(SPLIT_OF_MEASURE) == commands.MEASURES


@pytest.mark.parametrize(
    ('arguments', 'config'),
    [
        ('m.pth', None),
        ('c.py m.pth', 'c.py'),
        ('c.py --amp m.pth', 'c.py'),
        ('m.pth --config c', 'c'),
    ],
)
def test_a_config_may_come_first_or_as_an_option(arguments, config):
    args = parse_arguments(['test', *arguments.split()])
    assert (args.config, args.checkpoint) == (config, 'm.pth')


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('trian', "invalid choice: 'trian'"),
        ('compare sps --seed 1', 'Did you mean --seeds?'),
        ('train a --lr 0.1', '--cfg-options optim_wrapper.optimizer.lr='),
        ('export m.pth --format onnx', 'cannot use --format (see'),
        ('robustness --eps 2/255 m.pth', 'before any option'),
        ('train --data birds --epochs 0', 'at least 1'),
        ('train a --cfg-options epochs 5', "not 'epochs'"),
        ('train a --cfg-options size=(1,2', 'paired brackets'),
        ('train a --adversarial 2', 'write 2/255'),
        ('test', 'give one checkpoint'),
        ('test a b --config c', 'at most one config'),
    ],
)
def test_a_mistyped_command_gets_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
