import gc
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from mmpretrain.registry import MODELS
from pytorch_grad_cam import GradCAM, HiResCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from timm.models import SwinTransformer, VisionTransformer
from torch import nn

from fgreg_plugin import PixelModel, UsageError
from fgreg_plugin.explain import Explainer
from fgreg_plugin.explain.saliency import DELETED_FRACTIONS, delete_cells, rank_cells

SIZE = (32, 48)
VIT = {'img_size': SIZE, 'patch_size': 8, 'embed_dim': 16, 'depth': 2, 'num_heads': 2}
MM_VIT = {'embed_dims': 16, 'num_layers': 2, 'num_heads': 2, 'feedforward_channels': 16}
MM_SWIN = {'embed_dims': 8, 'depths': [1, 1], 'num_heads': [1, 1]}


def build_classifier(backbone, head, neck='GlobalAveragePooling'):
    settings = {'backbone': backbone, 'neck': neck and {'type': neck}}
    head = {'type': 'LinearClsHead', 'num_classes': 5} | head
    return PixelModel(
        MODELS.build(
            {
                'type': 'ImageClassifier',
                'head': head,
                'data_preprocessor': {'mean': [120.0] * 3, 'std': [60.0] * 3, 'to_rgb': True},
                **settings,
            }
        )
    )


def build_compact_resnet(**head):
    backbone = {'type': 'CompactResNet', 'widths': (4, 8, 8), 'depths': (1, 1, 1)}
    return build_classifier(backbone | {'out_indices': (-2, -1)}, head, neck=None)


def make_token_reshaper(prefix):
    return lambda x: x[:, prefix:].reshape(len(x), 4, 6, -1).permute(0, 3, 1, 2)


# Each model, with the layer and reshaping that a user of pytorch-grad-cam would have to supply.
CASES = {
    'resnet': (lambda: timm.create_model('test_resnet'), 'layer4', None),
    'acad': (
        lambda: build_compact_resnet(type='ACADClsHead', in_channels=8),
        'classifier.backbone.stages.2',
        None,
    ),
    'sps': (
        lambda: build_compact_resnet(type='SPSMidLevelHead', in_channels=(8, 8)),
        'classifier.backbone.stages.2',
        None,
    ),
    'vit': (
        lambda: VisionTransformer(**VIT, qk_norm=True),
        'blocks.1.norm1',
        make_token_reshaper(1),
    ),
    'vit with registers, pooled': (
        lambda: VisionTransformer(**VIT, reg_tokens=4, global_pool='avg'),
        'norm',
        make_token_reshaper(5),
    ),
    'swin': (
        lambda: SwinTransformer(SIZE, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=2),
        'norm',
        lambda x: x.permute(0, 3, 1, 2),
    ),
    "MMPretrain's vit": (
        lambda: build_classifier(
            {'type': 'VisionTransformer', 'arch': MM_VIT, 'img_size': SIZE, 'patch_size': 8},
            {'in_channels': 16},
            neck=None,
        ),
        'classifier.backbone.layers.1.ln1',
        make_token_reshaper(1),
    ),
    "MMPretrain's swin": (
        lambda: build_classifier(
            {'type': 'SwinTransformer', 'arch': MM_SWIN, 'window_size': 2, 'out_indices': (1,)},
            {'in_channels': 16},
        ),
        'classifier.backbone.norm1',
        make_token_reshaper(0),
    ),
}


def compute_reference_maps(model, layer, reshape, images, classes):
    is_class_token_read = layer.endswith(('blocks.1.norm1', 'ln1'))
    method = HiResCAM if is_class_token_read else GradCAM
    with method(model, [model.get_submodule(layer)], reshape) as reference:
        return reference(images, [ClassifierOutputTarget(label) for label in classes])


@pytest.mark.parametrize('case', CASES)
def test_target_layer_and_maps_match_pytorch_grad_cam(case):
    build, layer, reshape = CASES[case]
    model, images, classes = build(), torch.rand(5, 3, *SIZE), [0, 1, 2, 3, 4]
    explainer = Explainer(model, images)
    maps = explainer(images, classes).grad_cam.numpy()
    assert explainer.layer == layer
    assert maps.max() == 1
    assert (
        np.abs(maps - compute_reference_maps(model, layer, reshape, images, classes)).max() < 5e-3
    )


def test_selected_convolution_is_read_before_batch_norm(digits):
    model, images, labels = digits
    maps = Explainer(model, images, layer='0')(images, labels).grad_cam.numpy()
    assert (
        np.abs(maps - compute_reference_maps(deepcopy(model), '0', None, images, labels)).max()
        < 1e-3
    )


def test_explainer_preserves_parameters_gradients_modes_and_rng():
    model, images = build_compact_resnet(type='ACADClsHead', in_channels=8), torch.rand(3, 3, *SIZE)
    model(images).sum().backward()
    model.classifier.backbone.stem.eval()

    def take_snapshot():
        tensors = [*model.state_dict().values(), *(item.grad for item in model.parameters())]
        flags = [(m.training, len(m._forward_hooks)) for m in model.modules()]
        flags += [item.requires_grad for item in model.parameters()]
        return [item.tolist() for item in (*tensors, torch.get_rng_state())], flags

    before = take_snapshot()
    with torch.inference_mode():
        assert Explainer(model, images)(images.clone()).grad_cam.any()
    assert take_snapshot() == before


def test_explainer_leaks_no_tensors(digits):
    model, images, _ = digits
    explainer, counts = Explainer(model, images), []
    for calls in (1, 50):
        for _ in range(calls):
            explainer(images[:2])
        counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_invalid_layer_and_classes_raise_usage_error(digits):
    model, images, _ = digits
    with pytest.raises(UsageError, match="no layer named '6'"):
        Explainer(model, images, layer='6')
    with pytest.raises(UsageError, match='no layer that'):
        Explainer(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), images)
    for classes in (10, -1, [1, 2], 0.5):
        with pytest.raises(UsageError, match='one index below 10'):
            Explainer(model, images)(images, classes)


def test_deletion_removes_most_salient_cells_first():
    image, saliency = torch.zeros(1, 10, 8), torch.zeros(5, 4)
    image[0, 2:4, 6:], saliency[1, 3] = 1, 1

    def get_maxima(saliency):
        images = delete_cells(image, rank_cells(saliency, torch.Generator()))
        return images.amax((1, 2, 3)).tolist()

    mean, count = pytest.approx(4 / 80), len(DELETED_FRACTIONS) - 1
    assert get_maxima(saliency) == [1] + [mean] * count
    assert get_maxima(-saliency) == [1] * count + [mean]


def test_rank_cells_orders_by_saliency_and_shuffles_ties():
    saliency = torch.randperm(100).reshape(10, 10)
    assert torch.equal(rank_cells(saliency, torch.Generator()), 99 - saliency)
    ranks = rank_cells(torch.zeros(10, 10), torch.Generator()).flatten().tolist()
    assert sorted(ranks) == list(range(100)) != ranks
