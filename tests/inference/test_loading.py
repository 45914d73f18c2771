import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmpretrain.apis import ImageClassificationInferencer
from mmpretrain.registry import MODELS
from PIL import Image

from fgreg_plugin import UsageError, load
from fgreg_plugin.checkpoints import Checkpoint, config_sanitizer
from fgreg_plugin.checkpoints.saved_config import parse_config
from fgreg_plugin.training.config_files import list_shipped_configs, read_config

from .helpers import CLASSES, LOAD, PACK, PIPELINE, run_cli, save_edited, save_untrained

GREY = dict(
    backbone=dict(type='CompactResNet', in_channels=1, widths=(8,), depths=(1,)),
    data_preprocessor=dict(mean=[30], std=[70]),
)
KEYS = st.from_regex(r'k[a-z_]{0,4}', fullmatch=True)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(KEYS | st.sampled_from(['a.b', 3]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_the_parser_reads_back_what_mmengine_writes(settings):
    text = Config(settings, format_python_code=False).pretty_text
    assert parse_config(text).to_dict() == settings


def test_the_module_gives_the_scores_of_a_test_run(trained, tested):
    model = load(trained[1])
    assert model.classes == list(CLASSES) and model.input_shape == (3, 16, 16)
    assert not any(module.training for module in model.modules())
    assert model.config['train_cfg']['max_epochs'] == 3
    scores = model(torch.stack([model.preprocess(path) for path in tested])).softmax(1)
    torch.testing.assert_close(scores, torch.stack([item.pred_score for item in tested.values()]))


def test_mmpretrains_inferencer_takes_the_checkpoint(trained, tested):
    config, checkpoint = map(str, trained)
    for inferencer in (
        ImageClassificationInferencer(config, checkpoint),
        ImageClassificationInferencer(load(checkpoint).classifier),
    ):
        for result, sample in zip(inferencer(list(tested), batch_size=16), tested.values()):
            assert result['pred_class'] == CLASSES[sample.pred_label]
            np.testing.assert_allclose(result['pred_scores'], sample.pred_score, atol=1e-5)


@pytest.mark.parametrize(
    ('settings', 'given_as'),
    [
        (dict(pipeline=[LOAD, PACK]), 'BGR'),
        (dict(pipeline=[LOAD, PACK], to_rgb=False), 'BGR'),
        (dict(pipeline=[LOAD, dict(type='NumpyToPIL', to_rgb=True), PACK], to_rgb=False), 'RGB'),
        (dict(pipeline=[PACK], dataset='CIFAR10', to_rgb=False), 'RGB'),
        (dict(pipeline=[PACK], dataset='CIFAR10'), 'RGB'),
        (dict(pipeline=[PACK], dataset='CIFAR10BGR'), 'BGR'),
        (dict(pipeline=[LOAD | dict(color_type='grayscale'), PACK], **GREY), 'L'),
        (dict(pipeline=[LOAD | dict(color_type='grayscale'), PACK]), 'L'),
    ],
)
def test_the_classifier_gets_its_channels_as_in_training(settings, given_as, tmp_path):
    classifier = save_untrained(tmp_path / 'm.pth', **settings)
    pixels = np.random.default_rng(0).integers((0, 50, 150), (50, 150, 256), (32, 32, 3))
    picture = Image.fromarray(pixels.astype(np.uint8)).convert(given_as.replace('BGR', 'RGB'))
    picture.save(tmp_path / 'a.png')
    image = torch.tensor(np.atleast_3d(picture)).permute(2, 0, 1)
    (sample,) = classifier.test_step({'inputs': [image.flip(0) if given_as == 'BGR' else image]})

    model = load(tmp_path / 'm.pth')
    assert model.classes == ['0', '1', '2', '3'] and model.input_shape[0] == len(image)
    assert torch.equal(model.preprocess(tmp_path / 'a.png'), image / 255)
    torch.testing.assert_close(model(image[None] / 255).softmax(1)[0], sample.pred_score)
    (result,) = ImageClassificationInferencer(model.classifier)(str(tmp_path / 'a.png'))
    np.testing.assert_allclose(result['pred_scores'], sample.pred_score.detach(), atol=1e-6)


@pytest.mark.parametrize('parts', [GREY, {}])
def test_a_file_is_resized_for_a_dataset_of_arrays(parts, tmp_path):
    save_untrained(tmp_path / 'm.pth', dataset='FashionMNIST', pipeline=[PACK], **parts)
    Image.new('RGB', (300, 200), (51, 51, 51)).save(tmp_path / 'a.png')
    image = load(tmp_path / 'm.pth').preprocess(tmp_path / 'a.png')
    torch.testing.assert_close(image, torch.full((1, 28, 28), 0.2))


@pytest.mark.parametrize(
    'backbone',
    [
        dict(type='TimmFeatures', model_name='test_resnet'),
        dict(type='mmpretrain.TIMMBackbone', model_name='test_resnet', features_only=True),
    ],
)
def test_no_pretrained_weights_are_downloaded(backbone, tmp_path):
    head = dict(type='LinearClsHead', num_classes=4, in_channels=96)
    save_untrained(tmp_path / 'm.pth', backbone=backbone, head=head)
    sources = {
        'model.backbone.model_name': 'hf-hub:timm/test_resnet.r160_in1k',
        'model.backbone.pretrained': True,
        'model.backbone.checkpoint_path': str(tmp_path / 'gone.pth'),
        'model.init_cfg': dict(type='Pretrained', checkpoint=str(tmp_path / 'gone.pth')),
    }
    assert len(load(save_edited(tmp_path / 'm.pth', tmp_path / 'e.pth', sources)).classes) == 4


@pytest.fixture
def canary(tmp_path, monkeypatch):
    """A module of that name leaves a file when it is imported, as any code might."""
    mark = tmp_path / 'ran'
    (tmp_path / 'canary.py').write_text(f'open({str(mark)!r}, "w").close()\nThing = dict\n')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    assert not mark.exists() and 'canary' not in sys.modules


def _insert_transform(step):
    return {'test_dataloader.dataset.pipeline': [LOAD, step, *PIPELINE[1:]]}


@pytest.mark.parametrize(
    ('settings', 'text', 'message'),
    [
        ({}, 'import canary', 'not plain data'),
        ({}, "model = __import__('canary')", 'no model'),
        ({'model.backbone.type': 'canary.Thing'}, '', 'canary.Thing'),
        ({'model.type': 'HuggingFaceClassifier'}, '', 'HuggingFaceClassifier'),
        ({'model.head.type': 'VQAGenerationHead'}, '', 'VQAGenerationHead'),
        ({'model.backbone.model_name': 'local-dir:canary'}, '', 'local-dir'),
        ({'model.neck': dict(type='TIMMBackbone', norm_layer='canary')}, '', 'canary'),
        (_insert_transform(dict(type='canary.Thing')), '', 'canary.Thing'),
        (
            _insert_transform(dict(type='torchvision/Resize', dtype='x or __import__("canary")')),
            '',
            'dtype',
        ),
    ],
)
def test_a_config_that_would_run_code_is_rejected(settings, text, message, trained, canary, capsys):
    checkpoint = save_edited(trained[1], 'edited.pth', settings, text)
    with pytest.raises(UsageError, match=message):
        load(checkpoint)
    assert run_cli('test', checkpoint) == 2
    assert message in capsys.readouterr().err
    assert load(checkpoint, trained[0]).classes == list(CLASSES)


@pytest.mark.parametrize(
    'settings',
    [
        {
            'test_dataloader.dataset.type': 'BaseDataset',
            'test_dataloader.dataset.ann_file': 'a.pkl',
        },
        {'test_dataloader.dataset.data_root': 'petrel://photos'},
        {'test_dataloader.dataset.type': 'LabelledImages'},
        {'test_evaluator': dict(type='DumpResults', out_file_path='x.pkl')},
    ],
)
def test_data_or_metrics_that_could_unpickle_or_write_are_rejected(
    settings, trained, canary, capsys
):
    assert run_cli('test', save_edited(trained[1], 'edited.pth', settings)) == 2
    assert 'not accepted from a checkpoint' in capsys.readouterr().err


def test_imports_hooks_and_output_paths_are_ignored(trained, canary, tmp_path):
    elsewhere = str(tmp_path / 'elsewhere')
    settings = {
        'custom_imports': dict(imports=['canary']),
        'custom_hooks': [dict(type='canary.Thing')],
        'default_scope': 'canary',
        'model._scope_': 'canary',
        'test_dataloader.collate_fn.type': 'canary.Thing',
        'test_evaluator': dict(type='Robustness', resume_dir=elsewhere, max_images=1, checks=False),
        'work_dir': elsewhere,
    }
    checkpoint = save_edited(trained[1], 'edited.pth', settings, "seed = __import__('canary')")
    assert load(checkpoint).classes == list(CLASSES)
    assert run_cli('test', checkpoint, '--cfg-options', 'test_evaluator.0.eps=0.5') == 0
    assert not (tmp_path / 'elsewhere').exists()


def test_a_dataset_that_downloads_by_default_does_not():
    assert config_sanitizer.sanitize_dataset_config(dict(type='FashionMNIST'))['download'] is False


@pytest.mark.parametrize(
    'name',
    [
        *(name for name in list_shipped_configs() if 'cub' in name or name.startswith('acad')),
        'mmpretrain::resnet/resnet18_8xb16_cifar10.py',
        'mmpretrain::efficientnet/efficientnet-b0_8xb32_in1k.py',
        'mmpretrain::swin_transformer/swin-tiny_16xb64_in1k.py',
    ],
)
def test_ordinary_configs_pass_the_sanitizer(name, tmp_path):
    cfg = read_config(name).to_dict()
    dataset = cfg['test_dataloader']['dataset']
    torch.save({'state_dict': {}, 'meta': {'dataset_meta': {'classes': ['a']}}}, tmp_path / 'a.pth')
    model = Checkpoint(tmp_path / 'a.pth').get_model_config(cfg)
    assert config_sanitizer.sanitize_model_config(model)['head']['num_classes']
    assert config_sanitizer.sanitize_dataset_config(dataset)['pipeline'] == dataset['pipeline']
    assert config_sanitizer.sanitize_metric_configs([cfg['test_evaluator']])


def test_a_checkpoint_that_does_not_fit_is_never_loaded_in_part(trained, tmp_path):
    with pytest.raises(UsageError, match='does not fit'):
        load(save_edited(trained[1], tmp_path / 'e.pth', {'model.head.num_classes': 5}))
    torch.save(load(trained[1]).classifier.state_dict(), tmp_path / 'bare.pth')
    with pytest.raises(UsageError, match='holds no config'):
        load(tmp_path / 'bare.pth')
    assert len(load(tmp_path / 'bare.pth', trained[0]).classes) == 4


def test_a_pipeline_that_normalizes_is_rejected(trained):
    cfg = Config.fromfile(trained[0])
    cfg.merge_from_dict(_insert_transform(dict(type='Normalize', mean=[0] * 3, std=[9] * 3)))
    with pytest.raises(UsageError, match='Remove Normalize'):
        load(trained[1], cfg)


def test_a_model_trained_with_sync_batch_norm_runs_in_one_process(tmp_path):
    backbone = dict(type='ResNet', depth=18, base_channels=1, norm_cfg=dict(type='SyncBN'))
    save_untrained(tmp_path / 'm.pth', backbone=backbone)
    assert load(tmp_path / 'm.pth')(torch.rand(2, 3, 16, 16)).shape == (2, 4)


def test_a_multi_label_head_is_not_given_a_softmax(tmp_path):
    head = dict(type='MultiLabelLinearClsHead', num_classes=4, in_channels=8)
    save_untrained(tmp_path / 'm.pth', head=head)
    config = Config(parse_config(torch.load(tmp_path / 'm.pth')['meta']['cfg']))
    with pytest.raises(UsageError, match='one class per image'):
        load(tmp_path / 'm.pth', config)


def test_a_lora_model_gets_its_base_weights_from_its_config(tmp_path):
    architecture = dict(embed_dims=8, num_layers=1, num_heads=1, feedforward_channels=8)
    module = dict(type='VisionTransformer', arch=architecture, img_size=16, patch_size=8)
    torch.save(MODELS.build(module).state_dict(), tmp_path / 'base.pth')
    module['init_cfg'] = dict(type='Pretrained', checkpoint=str(tmp_path / 'base.pth'))
    backbone = dict(type='LoRAModel', module=module, rank=2, targets=[dict(type='qkv')])
    expected = save_untrained(tmp_path / 'lora.pth', backbone=backbone, neck=None)
    config = Config(Checkpoint(tmp_path / 'lora.pth').config.to_dict())
    inputs = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(
        load(tmp_path / 'lora.pth', config).classifier(inputs), expected(inputs)
    )
