import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from fgreg_plugin import create_model, load, predict

from ..helpers import ROOT
from .helpers import CLASSES, run_cli, save_untrained


def test_onnx_gives_the_scores_of_a_test_run(trained, tested):
    onnxruntime = pytest.importorskip('onnxruntime')
    assert run_cli('export', trained[1]) == 0
    path = trained[1].parent / 'export' / 'epoch_3.onnx'
    assert path.with_suffix('.safetensors').exists()
    assert str(ROOT).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map['classes']) == list(CLASSES)
    images = torch.stack(list(map(load(trained[1]).preprocess, tested)))
    (logits,) = session.run(['logits'], {'images': images.numpy()})
    expected = torch.stack([sample.pred_score for sample in tested.values()])
    torch.testing.assert_close(torch.tensor(logits).softmax(1), expected)


def test_onnx_with_preprocessing_gives_the_scores_of_predict(trained, tested, tmp_path):
    onnxruntime = pytest.importorskip('onnxruntime')
    path = tmp_path / 'm.onnx'
    assert run_cli('export', trained[1], '--out', path, '--include-preprocessing') == 0
    assert str(ROOT).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map['classes'])
    for expected in predict(load(trained[1]), list(tested)[::4], top_k=4):
        (scores,) = session.run(['scores'], {'image': np.asarray(Image.open(expected.path))})
        expected_scores = dict(zip(expected.labels, expected.scores))
        assert dict(zip(classes, scores.tolist())) == pytest.approx(expected_scores, abs=0.01)


def test_swin_exports_for_any_batch_size(tmp_path):
    onnxruntime = pytest.importorskip('onnxruntime')
    architecture = dict(embed_dims=8, depths=[1], num_heads=[1])
    backbone = dict(type='SwinTransformer', arch=architecture, img_size=16, window_size=2)
    save_untrained(tmp_path / 'm.pth', backbone=backbone | dict(out_indices=(0,)))
    assert run_cli('export', tmp_path / 'm.pth', '--out', tmp_path / 'm.onnx') == 0
    images, session = torch.rand(5, 3, 16, 16), onnxruntime.InferenceSession(tmp_path / 'm.onnx')
    (logits,) = session.run(['logits'], {'images': images.numpy()})
    torch.testing.assert_close(torch.tensor(logits), load(tmp_path / 'm.pth')(images))


@pytest.mark.parametrize(
    ('method', 'channels', 'head'),
    [
        ('plain', 'BGR', dict(type='LinearClsHead', in_channels=96)),
        ('acad', 'RGB', dict(type='ACADClsHead', in_channels=96)),
        ('acad+sps', 'RGB', dict(type='SPSMidLevelHead', in_channels=(192, 96), acad={})),
    ],
)
def test_safetensors_load_into_the_plain_torch_model(method, channels, head, tmp_path):
    backbone = dict(type='TimmFeatures', model_name='test_resnet', out_indices=(-2, -1))
    parts = dict(backbone=backbone, head=head | dict(num_classes=4), to_rgb=channels == 'RGB')
    checkpoint, out = tmp_path / 'm.pth', tmp_path / 'm.safetensors'
    save_untrained(checkpoint, **parts, **({} if method == 'plain' else {'neck': None}))
    assert run_cli('export', checkpoint, '--out', out) == 0
    model = create_model('test_resnet', method, num_classes=4).eval()
    model.load_state_dict(load_file(out))
    with safe_open(out, 'pt') as file:
        mean, std = (torch.tensor(json.loads(file.metadata()[key])) for key in ('mean', 'std'))
        assert json.loads(file.metadata()['channels']) == channels
    images = torch.rand(2, 3, 32, 32)
    ordered = images[:, ['RGB'.index(channel) for channel in channels]]
    normalised = (ordered - mean[:, None, None]) / std[:, None, None]
    torch.testing.assert_close(model(normalised), load(checkpoint)(images))


def test_what_cannot_be_exported_gets_one_line(trained, tmp_path, monkeypatch, capsys):
    assert run_cli('export', trained[1], '--out', tmp_path / 'm.tflite') == 2
    assert '.safetensors or .onnx' in capsys.readouterr().err
    flag = '--include-preprocessing'
    assert run_cli('export', trained[1], '--out', tmp_path / 'm.safetensors', flag) == 2
    assert f'{flag} needs an .onnx file' in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, 'onnxscript', None)
    monkeypatch.delitem(sys.modules, 'fgreg_plugin.inference.onnx_export', raising=False)
    monkeypatch.delattr('fgreg_plugin.inference.onnx_export', raising=False)
    assert run_cli('export', trained[1], '--out', tmp_path / 'm.onnx') == 2
    advice = 'Use Python 3.14' if sys.version_info >= (3, 15) else 'pip install'
    assert advice in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
