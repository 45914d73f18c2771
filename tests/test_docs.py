"""The manual: its size, links and API reference, and the examples of its pages and of `--help`.

Every `fgreg` line is parsed, and the configs, options and studies that it names are resolved. Lines
on the user's own images and models also run, once for each set of options, with a tiny backbone.
Python blocks are executed, and the extensions that they define are used. Configs are read and their
types looked up, and those that change a model of MMPretrain's take a step.
"""

import ast
import re
import runpy
import shlex
import shutil
from collections import OrderedDict
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
from mmengine.registry import DefaultScope
from mmpretrain import registry
from torch import nn

import fgreg_plugin
from fgreg_launcher import commands, parse_arguments
from fgreg_plugin.cli import main
from fgreg_plugin.nn.dropouts.base import REGULARISERS
from fgreg_plugin.studies.plan import _read_study
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import Experiment

from .datasets.own_files import add_images
from .helpers import ROOT, make_data_samples

MANUAL_PAGES = sorted(ROOT.glob('docs/*.md'))
PAGES = [ROOT / 'README.md', *MANUAL_PAGES]
PLACEHOLDERS = {'CONFIG': 'plain_digits', 'CHECKPOINT': 'model.pth'}
HAS_ONNXRUNTIME = find_spec('onnxruntime') is not None  # it has no build for Python 3.15
BACKBONE = 'test_resnet'
TINY_TRAINING = f'--backbone {BACKBONE} --method sps --size 32 --epochs 1'
TINY = {
    'train': f'{TINY_TRAINING} --cfg-options model.backbone.pretrained=False',
    'robustness': '--max-images 1 --no-checks --eps 0.5',  # a radius that no image resists
}
TINY_DIGITS = (
    '--no-validate --cfg-options train_cfg.max_epochs=1 train_dataloader.dataset.indices=40'
)
TOO_SLOW = {'paper', 'corruptions', 'autoattack', 'blackbox', 'boxes'}  # 'boxes' needs CUB's


def test_the_manual_has_at_most_12_pages_and_12000_words():
    assert len(MANUAL_PAGES) <= 12
    assert sum(len(page.read_text('utf-8').split()) for page in MANUAL_PAGES) <= 12_000


def read_prose(page):
    return re.sub(r'^```.*?^```', '', page.read_text('utf-8'), flags=re.S | re.M)


def find_anchors(page):
    headings = re.findall(r'^#+ (.*)', read_prose(page), re.M)
    return {re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings}


def test_links_resolve_and_reach_every_file_in_docs():
    targets = set()
    for page in [*PAGES, ROOT / 'CHANGELOG.md']:
        for path, anchor in re.findall(r'\]\((?!https:)([^)#]*)#?([^)]*)\)', read_prose(page)):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in find_anchors(target), (page.name, path, anchor)
            targets.add(target)
    assert set(ROOT.glob('docs/*')) - targets == set()


def test_the_source_names_only_existing_pages():
    for directory in ('configs', 'fgreg_launcher', 'fgreg_plugin', 'tools'):
        for path in (ROOT / directory).rglob('*.py'):
            for name in re.findall(r'\bdocs/\w+\.md', path.read_text('utf-8')):
                assert (ROOT / name).exists(), (path, name)


def test_the_api_reference_matches_the_docstrings():
    expected = runpy.run_path(ROOT / 'tools' / 'make_api_reference.py')['render_reference']()
    actual = (ROOT / 'docs' / 'api.md').read_text('utf-8')
    assert actual == expected, 'Run python tools/make_api_reference.py.'


def find_code_blocks(page, language):
    return re.findall(rf'^```{language}\n(.*?)^```', page.read_text('utf-8'), re.S | re.M)


def expand_argument(argument):
    """As bash expands {a,b}, and with stand-ins for a synopsis."""
    argument = argument.replace('=SEED', '=1')
    if actual := re.fullmatch(r'(.*)\{(.*,.*)\}(.*)', argument):
        return [actual[1] + item + actual[3] for item in actual[2].split(',')]
    return [] if re.fullmatch(r'\[[A-Z.]+\]', argument) else [PLACEHOLDERS.get(argument, argument)]


def find_command_lines():
    texts = [block for page in PAGES for block in find_code_blocks(page, 'bash')]
    text = '\n'.join([*texts, *(add.__doc__ for add in commands.COMMANDS.values())]).replace(
        '\\\n', ''
    )
    lines = (shlex.split(line, comments=True) for line in re.findall(r'^ *fgreg (.*)', text, re.M))
    return list(
        dict.fromkeys(
            tuple(w for argument in line for w in expand_argument(argument)) for line in lines
        )
    )


@pytest.fixture(scope='module')
def example_directory(tmp_path_factory):
    """A directory with the files that the examples name, and a model trained on its birds."""
    directory = tmp_path_factory.mktemp('examples')
    write_images = runpy.run_path(ROOT / 'tools' / 'make_example_images.py')['write_images']
    write_images(directory, images_per_class=4)
    add_images(directory, 'other_birds/wren/other.jpg', 'photos/a.jpg')
    add_images(directory, 'a.jpg', 'bird.jpg', 'one_more.jpg')
    (directory / 'configs').symlink_to(ROOT / 'configs')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr('mmengine.runner.runner.collect_env', dict)  # slower than these runs
        assert main(f'train --data birds --work-dir . {TINY["train"]}'.split()) == 0
        if HAS_ONNXRUNTIME:
            assert (
                main(['export', 'model.pth', '--include-preprocessing', '--out', 'model.onnx']) == 0
            )
        yield directory


def provide_checkpoints(text):
    for name in map(Path, re.findall(r'[\w./]+\.pth', text)):
        if not name.exists():
            name.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy('model.pth', name)


def test_every_command_line_parses_and_names_what_exists(monkeypatch):
    monkeypatch.chdir(ROOT)
    read = cache(read_config)
    for arguments in find_command_lines():
        args = parse_arguments(arguments)
        for name in filter(None, getattr(args, 'names', [getattr(args, 'config', None)])):
            if actual := _read_study(name):
                assert {*(args.settings or ())} <= {*actual[0].settings}, arguments
                assert {*(args.methods or ())} <= {*actual[0].methods}, arguments
            elif not name.endswith('.py') or name.startswith(('configs/', 'mmpretrain::')):
                Experiment(read(name).copy()).apply_options(getattr(args, 'cfg_options', {}))


def test_the_lines_on_own_images_and_models_run(example_directory):
    done = {('export', '--include-preprocessing')}  # by the fixture
    for arguments in find_command_lines():
        args, options = (
            parse_arguments(arguments),
            {argument for argument in arguments if argument.startswith('--')},
        )
        kind = (args.command, *sorted(options - {'--out', '--max-images'}))
        if args.command == 'train' and str(args.config).endswith('_digits') and not args.data_root:
            assert main([*arguments, *TINY_DIGITS.split()]) == 0, arguments
        if args.command == 'export' and not HAS_ONNXRUNTIME:
            continue
        if kind in done or TOO_SLOW & {*arguments} or getattr(args, 'config', None):
            continue
        if (
            args.command in ('demo', 'compare')
            or not Path(getattr(args, 'data', '') or '').exists()
        ):
            continue
        if args.command == 'plot':
            arguments = ('plot', '.')
        provide_checkpoints(' '.join(arguments))
        assert main([*arguments, *TINY.get(args.command, '').split()]) == 0, arguments
        done.add(kind)
    not_run = commands.COMMANDS.keys() - {kind[0] for kind in done}
    assert not_run == {'compare', 'demo'}


def is_config(block):
    nodes = [*ast.walk(ast.parse(block))]
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    return calls == {'dict'}


def train_tiny(train_model, config=None, **options):
    tiny_model = dict(backbone=BACKBONE, size=32, cfg_options={'model.backbone.pretrained': False})
    return train_model(config, **options | (tiny_model if config is None else {}) | {'epochs': 1})


def attack_tiny(attack_model, checkpoint, **options):
    return attack_model(checkpoint, **options | dict(max_images=1, checks=False, eps=0.5))


def use_extensions(names):
    head = registry.MODELS.build(dict(type='ClippedACADHead', num_classes=2, in_channels=64))
    assert head.eval().pre_logits((torch.linspace(0, 4, 64)[None],)).max() == 1

    output = names['StrongDropout']()(torch.arange(100.0)[None])[0]
    assert output[:50].tolist() == list(range(50))
    assert 0 < output[50:].count_nonzero() < 50

    add_images(Path('moths'), 'images/a.jpg', 'images/b.jpg')
    Path('moths/train.txt').write_text('a.jpg tiger\nb.jpg hawk\n')
    moths = registry.DATASETS.build(dict(type='Moths', data_root='moths'))
    assert list(moths.get_gt_labels()) == [1, 0]


@pytest.mark.parametrize(
    'page', [p for p in PAGES if find_code_blocks(p, 'python')], ids=lambda p: p.stem
)
def test_the_python_blocks_run(page, example_directory, monkeypatch):
    create = timm.create_model

    def create_tiny(name, pretrained=False, **options):
        return create(BACKBONE, **options)

    monkeypatch.setattr(timm, 'create_model', create_tiny)
    tiny_training = partial(train_tiny, fgreg_plugin.train_model)
    monkeypatch.setattr(fgreg_plugin, 'train_model', tiny_training)
    monkeypatch.setattr(
        fgreg_plugin, 'attack_model', partial(attack_tiny, fgreg_plugin.attack_model)
    )
    registries = [item for item in vars(registry).values() if isinstance(item, registry.Registry)]
    images, labels = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])
    names = dict(images=images, labels=labels, loader=[(images, labels)], epochs=2)
    names['model'] = nn.Sequential(OrderedDict(flat=nn.Flatten(), fc=nn.Linear(3072, 2))).eval()
    for block in find_code_blocks(page, 'python'):
        if 'onnxruntime' in block and not HAS_ONNXRUNTIME:
            continue
        provide_checkpoints(block)
        if is_config(block):
            Path('example.py').write_text(block)
            cfg = read_config('example.py')
            if 'mmpretrain::' in block:
                with DefaultScope.overwrite_default_scope('mmpretrain'):
                    classifier = registry.MODELS.build(cfg.model)
                sum(classifier.loss(images, make_data_samples(labels)).values()).backward()
            for kind in re.findall(r"\btype='(\w+)'", block):
                assert any(kind in item for item in (REGULARISERS, *registries)), block
        else:
            with mock.patch.dict(REGULARISERS):
                exec(block, names)
    if page.stem == 'contributing':
        use_extensions(names)
