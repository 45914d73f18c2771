import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from .helpers import ROOT

# A package imports only those before it.
PACKAGE_ORDER = (
    *('images', 'runtime'),
    *('patches', 'optimization', 'nn', 'attacks', 'explain', 'datasets', 'models', 'checkpoints'),
    *('engine', 'inference', 'evaluation', 'robustness', 'training', 'studies', 'report', 'apis'),
    'cli',
)
PLAIN_TORCH = {'explain', 'nn', 'attacks', 'optimization'}
PACKAGE = ROOT / 'fgreg_plugin'


def find_imports():
    """Yield (module, imported absolute name), also from inside functions."""
    for file in PACKAGE.glob('**/*.py'):
        package = '.'.join(file.relative_to(ROOT).parent.parts)
        module = f'{package}.{file.stem}'.removesuffix('.__init__')
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name('.' * node.level + (node.module or ''), package)
                yield from ((module, f'{source}.{alias.name}') for alias in node.names)


def test_a_package_imports_only_earlier_ones():
    order = ['errors', 'files', 'proportions', 'signals', *PACKAGE_ORDER]
    order.insert(order.index('apis'), 'file_prediction')
    ranks = {name: rank for rank, name in enumerate(order)}
    assert {path.parent.name for path in PACKAGE.glob('*/__init__.py')} == {*PACKAGE_ORDER}
    for module, name in find_imports():
        package, (library, other) = [*module.split('.'), ''][1], [*name.split('.'), ''][:2]
        if library == 'fgreg_plugin' and package in ranks:
            assert ranks[other] <= ranks[package], f'{module} imports {name}'
        assert not (package in PLAIN_TORCH and library.startswith('mm')), module


def test_the_modules_have_no_import_cycle():
    imports = list(find_imports())
    graph = {module: set() for module, _ in imports}
    for module, name in imports:
        graph[module].add(name if name in graph else name.rpartition('.')[0])
    assert len([*TopologicalSorter(graph).static_order()]) >= len(graph) > 100
