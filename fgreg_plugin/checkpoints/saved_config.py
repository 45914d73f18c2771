"""The config inside a checkpoint: Python text that is never run, with no absolute path.

A path is stored as '$WORK_DIR/RELATIVE_PATH', or from '~' if that would spell the user's name.
"""

import ast
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict

WORK_DIR_PREFIX = '$WORK_DIR/'
PATH_TABLE = Path('.fgreg', '.paths.json')  # in a work directory: stored path -> absolute path


def _parse_value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id='dict'), args=[inner], keywords=[]):
            return _parse_value(inner)
        case ast.Call(func=ast.Name(id='dict'), args=[], keywords=keywords):
            return {keyword.arg: _parse_value(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {k and _parse_value(k): _parse_value(value) for k, value in zip(keys, values)}
        case ast.List(elts=items):
            return [_parse_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_parse_value(item) for item in items)
    try:
        return ast.literal_eval(node)
    except ValueError:
        # Such as `range(5)`. It stays text, and so is an error only in a setting that is used.
        text = ast.unparse(node)
        return float(text) if text in ('inf', '-inf', 'nan') else text


def parse_config(text: str) -> ConfigDict:
    """Parse a dumped config as literals."""
    config = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                config[name] = _parse_value(value)
            case _:
                raise ValueError(f'line {statement.lineno} is not an assignment')
    return ConfigDict(config)


def map_strings(config: Any, convert: Callable[[str, Any], Any], key: str = '') -> Any:
    """Return a copy with `convert(key, value)` in place of each type and string, at any depth."""
    if key == 'type' or isinstance(config, str):
        return convert(key, config)
    if isinstance(config, list | tuple):
        return type(config)(map_strings(item, convert, key) for item in config)
    if isinstance(config, dict):
        return {name: map_strings(value, convert, name) for name, value in config.items()}
    return config


def read_path_table(work_dir: Path) -> dict[str, str]:
    path = work_dir / PATH_TABLE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def encode_paths(config: dict, work_dir: Path) -> tuple[dict, dict[str, str]]:
    """Return `config` in its stored form, and the absolute path of each stored one."""
    table = {}

    def encode(key: str, value: Any) -> Any:
        if key in ('type', 'classes') or not os.path.isabs(value) or value == os.sep:
            return value
        stored = WORK_DIR_PREFIX + os.path.relpath(value, work_dir)
        if Path(value).is_relative_to(Path.home()) and not work_dir.is_relative_to(Path.home()):
            stored = f'~/{os.path.relpath(value, Path.home())}'
        table[stored] = value
        return stored

    return map_strings(config, encode), table


def decode_paths(config: dict, directory: Path) -> dict:
    """Resolve the stored paths of a checkpoint in `directory`, which may have moved."""
    is_archive = directory.name.startswith('before_')
    table = read_path_table(work_dir := directory.parent if is_archive else directory)

    def decode(key: str, value: Any) -> Any:
        if key in ('type', 'classes') or not value.startswith((WORK_DIR_PREFIX, '~/')):
            return value
        relative = os.path.expanduser(value.removeprefix(WORK_DIR_PREFIX))
        candidates = [
            os.path.normpath(work_dir / relative),
            table.get(value, ''),  # the work directory has moved without the data
            os.path.abspath(relative.rpartition('../')[2]),  # the checkpoint has moved alone
        ]
        return next(filter(os.path.exists, candidates), candidates[1] or candidates[0])

    return map_strings(config, decode)
