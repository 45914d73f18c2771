"""Write docs/api.md from the signatures and docstrings. tests/test_docs.py keeps it current."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmpretrain import registry

import fgreg_plugin
from fgreg_plugin import errors, explain, nn
from fgreg_plugin.attacks.art_attacks import SUPPORTED_ATTACKS
from fgreg_plugin.engine.adversarial.objective import AdversarialConfig
from fgreg_plugin.nn.dropouts.base import REGULARISERS
from fgreg_plugin.robustness.config import RobustnessConfig

OUTPUT_PATH = Path(__file__).resolve().parents[1] / 'docs' / 'api.md'
HEADER = """# API reference

Generated from the docstrings. Pass options by keyword; `help()` explains them, or names the class
that does. Functions and classes are in `fgreg_plugin`, and the other names are a config's `type`.
Regularizers go in a `RegularisedClassifier`'s [`regularisers`](studies.md#baselines)."""
SECTIONS = {
    'Models': [registry.MODELS],
    'Datasets': [registry.DATASETS],
    'Transforms': [registry.TRANSFORMS],
    'Metrics': [registry.METRICS],
    'Hooks, loops and optimization': [
        registry.HOOKS,
        registry.LOOPS,
        registry.OPTIM_WRAPPER_CONSTRUCTORS,
        registry.PARAM_SCHEDULERS,
    ],
}
# The class that receives each type's `**kwargs`.
FORWARDED_OPTIONS = {
    'ACADClsHead': nn.ACADClassifier,
    'SPSMidLevelHead': nn.SPSClassifier,
    'AdversarialHook': AdversarialConfig,
    'Robustness': RobustnessConfig,
}
# Of a type: forwarded arguments, those that the framework supplies, and MMEngine's common ones.
OMITTED_PARAMETERS = {
    *('args', 'kwargs', 'options', 'settings'),
    *('runner', 'dataloader'),
    *('in_features', 'init_cfg', 'optimizer', 'optim_wrapper_cfg', 'saved_split'),
    *('collect_device', 'collect_dir', 'prefix', 'module', 'next_convolution', 'path'),
}


def get_summary(item: Any) -> str:
    """Return the first sentence of the docstring that `item` itself defines."""
    paragraph = ' '.join(inspect.cleandoc(item.__doc__).split('\n\n')[0].split())
    return re.split(r'(?<=\.) (?=[A-Z`])', paragraph)[0]


def format_parameters(item: Any) -> dict[str, str]:
    """Map each parameter to its text, with the default and without the annotation."""
    return {
        name: str(parameter.replace(annotation=parameter.empty)).replace(' ', '')
        for name, parameter in inspect.signature(item).parameters.items()
    }


def format_entry(name: str, item: Any) -> str:
    parameters = format_parameters(item)
    if inspect.isclass(item):
        parameters |= format_parameters(FORWARDED_OPTIONS.get(name, item)) | parameters
        parameters = {key: parameters[key] for key in parameters if key not in OMITTED_PARAMETERS}
    return f'- `{name}({", ".join(parameters.values())})`: {get_summary(item)}'


def find_registered_types(source: registry.Registry) -> Iterator[tuple[str, type]]:
    """Yield the types that the plugin adds. docs/host.md lists those that it replaces."""
    for name, item in sorted(source.module_dict.items()):
        is_own = item.__module__.startswith('fgreg_plugin')
        if is_own and all(base.__name__ != name for base in item.__mro__[1:]):
            yield name, item


def render_reference() -> str:
    exports = {name: getattr(fgreg_plugin, name) for name in fgreg_plugin.__all__}
    functions = [format_entry(*entry) for entry in exports.items() if inspect.isfunction(entry[1])]
    registered = {
        title: dict(entry for source in sources for entry in find_registered_types(source))
        for title, sources in SECTIONS.items()
    } | {'Regularizers': dict(sorted(REGULARISERS.items()))}
    classes = [
        f'- `{name}`: {get_summary(item)}'
        for name, item in (exports | {'explain.Explainer': explain.Explainer}).items()
        if inspect.isclass(item) and not any(name in types for types in registered.values())
    ]
    error_names = [
        f'`{name}`'
        for name, item in inspect.getmembers(errors, inspect.isclass)
        if errors.UsageError in item.__mro__[1:]
    ]
    blocks = [HEADER, '## Functions', '\n'.join(functions), '## Classes', '\n'.join(classes)]
    blocks.append(f'`UsageError` is a `ValueError`; `errors` has {", ".join(error_names)}.')
    for title, types in registered.items():
        blocks += [f'## {title}', '\n'.join(format_entry(*entry) for entry in types.items())]
    blocks += ['## ART attacks', ', '.join(f'`{name}`' for name in sorted(SUPPORTED_ATTACKS))]
    return '\n\n'.join(blocks) + '\n'


if __name__ == '__main__':
    OUTPUT_PATH.write_text(render_reference(), encoding='utf-8')
