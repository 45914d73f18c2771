"""Imports the MM libraries without noise, and replaces the removed APIs that they still call."""

import gc
import sys
import warnings
from contextlib import ExitStack, redirect_stdout
from importlib import import_module, metadata
from importlib.util import find_spec
from types import SimpleNamespace

try:
    import cv2  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'OpenCV cannot be imported ({error}). On a machine without libGL, run: '
        'pip install --force-reinstall --no-deps opencv-contrib-python-headless'
    ) from error

with warnings.catch_warnings(), ExitStack() as stack:
    if gc.isenabled():  # the libraries' objects live to the end, so searching them wastes a second
        gc.disable()
        stack.callback(gc.enable)
    warnings.simplefilter('ignore')  # about MMCV's compiled operators, which are never used
    from mmengine.config import config
    from mmengine.hub import hub
    from mmengine.logging import MMLogger
    from mmengine.utils.dl_utils import misc
    from mmpretrain.utils import dependency

    # MMPretrain's multimodal models raise a TypeError at import under transformers 5.
    if 'mmpretrain.models' not in sys.modules and any(
        int(distribution.version.split('.')[0]) >= 5
        for distribution in metadata.distributions(name='transformers')
    ):
        dependency.WITH_MULTIMODAL = False
    MMLogger.get_current_instance()  # binds its handler to the real stdout
    with redirect_stdout(None):  # the onedl fork prints a note about an optional package
        import mmpretrain.datasets
        import mmpretrain.models  # noqa: F401


def _get_package_directory(package: str) -> str:
    return find_spec(package).submodule_search_locations[0]  # type: ignore[index, union-attr]


if hasattr(misc, 'pkgutil'):  # upstream MMEngine, not the fork
    misc.pkgutil = SimpleNamespace(find_loader=find_spec)  # removed in Python 3.14
    if not find_spec('pkg_resources'):  # removed from setuptools; resolves 'mmpretrain::'
        config.is_installed, config.get_installed_path = find_spec, _get_package_directory
        hub.install_package, hub.get_installed_path = import_module, _get_package_directory
