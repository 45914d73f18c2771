"""Avoids repeating what takes longer than a tiny run: yapf, `collect_env` and `gc.collect`."""

import ast
import gc
from contextlib import contextmanager
from functools import cache

import pytest
from mmengine.utils.dl_utils import collect_env
from yapf.yapflib import yapf_api


@contextmanager
def cache_runner_startup():
    format_code, formatted = yapf_api.FormatCode, {}

    def format_by_statement(text, **options):
        statements = [ast.get_source_segment(text, node) for node in ast.parse(text).body]
        for statement in {*statements} - formatted.keys():
            formatted[statement] = format_code(statement, **options)[0]
        return ''.join(map(formatted.get, statements)), True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yapf_api, 'FormatCode', format_by_statement)
        patch.setattr('mmengine.config.config.FormatCode', format_by_statement, raising=False)
        patch.setattr('mmengine.runner.runner.collect_env', cache(collect_env))
        gc.freeze()
        yield
        gc.unfreeze()
