import io
import json
import os
import pickle
import struct
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint as mmengine_checkpoint
from mmpretrain.registry import MODELS
from safetensors.torch import save_file

from fgreg_plugin.errors import CheckpointError
from fgreg_plugin.training.experiment import build_runner

from ..helpers import make_tiny_config

load_checkpoint = partial(mmengine_checkpoint.CheckpointLoader.load_checkpoint, map_location='cpu')
save_legacy = partial(torch.save, _use_new_zipfile_serialization=False)
both_formats = pytest.mark.parametrize('save', [torch.save, save_legacy], ids=['zip', 'legacy'])


class CallOnUnpickle:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` on the loopback interface."""
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with HTTPServer(
        ('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f'http://127.0.0.1:{server.server_port}'
        server.shutdown()


@pytest.fixture
def mock_sources(tmp_path, server_url, monkeypatch):
    """Make every scheme resolve the names 'safe' and 'unsafe' to files in `tmp_path`."""
    urls = {name: f'{server_url}/{name}' for name in ('safe', 'unsafe')}
    monkeypatch.setattr(mmengine_checkpoint, 'get_torchvision_models', lambda: urls)
    monkeypatch.setattr(mmengine_checkpoint, 'get_mmcls_models', lambda: urls)
    monkeypatch.setenv('MMENGINE_HOME', str(tmp_path))
    local_paths = {f'local_{name}': name for name in urls}
    (tmp_path / 'open_mmlab.json').write_text(json.dumps(urls | local_paths))

    def read_file(uri):
        return (tmp_path / uri.split('/')[-1]).read_bytes()

    def get_pavi_model(name):
        return SimpleNamespace(name=name, download=lambda to: Path(to).write_bytes(read_file(name)))

    backend = SimpleNamespace(get=read_file)
    monkeypatch.setattr(mmengine_checkpoint, 'get_file_backend', lambda *_, **__: backend)
    pavi = SimpleNamespace(modelcloud=SimpleNamespace(get=get_pavi_model))
    monkeypatch.setitem(sys.modules, 'pavi', pavi)


PREFIXES = [
    *('{directory}/', '{url}/', 'torchvision://', 'modelzoo://', 'mmcls://', 'openmmlab://'),
    *('open-mmlab://', 'open-mmlab://local_', 's3://', 'petrel://', 'pavi://'),
]


@both_formats
@pytest.mark.parametrize('prefix', PREFIXES)
def test_every_source_uses_restricted_loader(prefix, save, mock_sources, server_url, tmp_path):
    prefix = prefix.format(directory=tmp_path, url=server_url)
    weights = {'backbone.weight': torch.arange(3.0)}
    save({'state_dict': weights, 'history': HistoryBuffer([2.0], [1])}, tmp_path / 'safe')
    (weight,) = load_checkpoint(f'{prefix}safe')['state_dict'].values()
    assert weight.tolist() == [0, 1, 2]
    payload = CallOnUnpickle(Path.touch, tmp_path / 'marker')
    save({'state_dict': weights, 'meta': payload}, tmp_path / 'unsafe')
    with pytest.raises(CheckpointError, match='could run code'):
        load_checkpoint(f'{prefix}unsafe')
    assert not (tmp_path / 'marker').exists()


def test_failed_download_names_url(server_url):
    with pytest.raises(CheckpointError, match=r'missing\.pth could not be downloaded.*404'):
        load_checkpoint(f'{server_url}/missing.pth')


@both_formats
def test_blocked_modules_and_getattr_are_rejected(save, tmp_path):
    path, marker = str(tmp_path / 'unsafe.pth'), tmp_path / 'marker'
    for call in ((os.mkdir, str(marker)), (getattr, HistoryBuffer, '__init__')):
        save({'state_dict': {}, 'meta': CallOnUnpickle(*call)}, path)
        with pytest.raises(CheckpointError, match='could run code'):
            load_checkpoint(path)
    assert not marker.exists()


def test_resume_does_not_execute_stored_config(trained_acad, tmp_path):
    checkpoint = load_checkpoint(str(trained_acad[1]))
    checkpoint['meta']['config'] = f'open({str(tmp_path / "marker")!r}, "w").close()'
    torch.save(checkpoint, tmp_path / 'old.pth')
    runner = build_runner(make_tiny_config('acad_digits', tmp_path))
    runner.resume(str(tmp_path / 'old.pth'))
    assert runner.epoch == 5
    assert not (tmp_path / 'marker').exists()


def test_loading_leaves_safe_globals_unchanged(tmp_path):
    torch.save({'history': HistoryBuffer([2.0], [1])}, path := tmp_path / 'a.pth')
    with torch.serialization.safe_globals([np.ndarray]):
        expected = set(torch.serialization.get_safe_globals())
        assert load_checkpoint(str(path))['history'].current() == 2
        assert set(torch.serialization.get_safe_globals()) == expected
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)


@both_formats
@pytest.mark.parametrize('length', [0, 3, 200, 5000, -10])
def test_truncated_checkpoint_is_rejected(save, length, tmp_path):
    save({'weight': torch.ones(2000)}, buffer := io.BytesIO())
    (tmp_path / 'truncated.pth').write_bytes(buffer.getvalue()[:length])
    with pytest.raises(CheckpointError, match=r'truncated\.pth is damaged'):
        load_checkpoint(str(tmp_path / 'truncated.pth'))


@pytest.mark.parametrize('fraction', [0.001, 0.5], ids=['pickle', 'tensor'])
def test_flipped_bit_is_detected(fraction, tmp_path):
    torch.save({'weight': torch.ones(30000)}, buffer := io.BytesIO())
    content = bytearray(buffer.getvalue())
    content[int(fraction * len(content))] ^= 0x80
    (tmp_path / 'corrupt.pth').write_bytes(content)
    with pytest.raises(CheckpointError, match=r'corrupt\.pth is damaged'):
        load_checkpoint(str(tmp_path / 'corrupt.pth'))


def test_file_without_checksums_loads(tmp_path, monkeypatch):
    monkeypatch.setattr('torch.serialization.get_crc32_options', lambda: False)
    torch.save({'a': torch.ones(9)}, tmp_path / 'a.pth')
    assert load_checkpoint(str(tmp_path / 'a.pth'))['a'].sum() == 9


def test_safetensors_file_loads(tmp_path):
    save_file({'a': torch.ones(9)}, tmp_path / 'a.safetensors')
    assert load_checkpoint(str(tmp_path / 'a.safetensors'))['a'].sum() == 9


def test_legacy_format_keeps_dtypes_and_views(tmp_path):
    matrix = torch.randn(4, 6)
    expected = {'matrix': matrix, 'view': matrix.T[1:], 'empty': torch.zeros(0)}
    expected |= {'scalar': torch.tensor(7), 'bf16': matrix.bfloat16(), 'mask': matrix > 0}
    save_legacy(expected, path := str(tmp_path / 'old.pth'))
    torch.testing.assert_close(load_checkpoint(path), expected, rtol=0, atol=0)
    assert load_checkpoint(path, map_location='meta')['matrix'].is_meta


@pytest.mark.parametrize(
    ('occurrence', 'size'),
    [(0, 2**31 - 1), (1, 70001)],
    ids=['storage exceeds file', 'tensor exceeds storage'],
)
def test_legacy_format_rejects_inconsistent_sizes(occurrence, size, tmp_path):
    save_legacy(torch.ones(70000), buffer := io.BytesIO())
    field = pickle.BININT + struct.pack('<i', 70000)
    parts = buffer.getvalue().split(field)
    replacement = pickle.BININT + struct.pack('<i', size)
    halves = field.join(parts[: occurrence + 1]), field.join(parts[occurrence + 1 :])
    (tmp_path / 'old.pth').write_bytes(replacement.join(halves))
    with pytest.raises(CheckpointError, match='is damaged'):
        load_checkpoint(str(tmp_path / 'old.pth'))


def test_pretrained_init_cfg_loads_legacy_format(tmp_path):
    weights = MODELS.build(dict(type='LeNet5')).state_dict()
    save_legacy({'state_dict': weights}, path := str(tmp_path / 'old.pth'))
    backbone = MODELS.build(dict(type='LeNet5'))
    backbone.init_cfg = dict(type='Pretrained', checkpoint=path)
    backbone.init_weights()
    torch.testing.assert_close(backbone.state_dict(), weights)
