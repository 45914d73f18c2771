"""The weights that training starts from: a pretrained backbone's, or another task's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

from mmengine.logging import print_log
from mmpretrain.models import TIMMBackbone
from torch import nn

from ..datasets.class_table import Classes
from ..models import TimmModule, check_pretrained_init, transfer_head_weights


@contextmanager
def protect_pretrained_weights(classifier: nn.Module, *, has_checkpoint: bool) -> Iterator[None]:
    """Wrap `init_weights`, so that a backbone ends with all of its pretrained weights, or raise.

    With a checkpoint, which replaces them, this package's timm backbones download nothing.
    """
    for module in classifier.modules():
        if has_checkpoint and isinstance(module, TimmModule):
            module.skip_pretrained_weights()
    # A classifier-level `init_cfg` would overwrite what `TIMMBackbone` has already loaded.
    loaded = {
        module: deepcopy(module.state_dict())
        for module in classifier.modules()
        if isinstance(module, TIMMBackbone) and module.is_init
    }
    init_cfg = getattr(classifier, 'init_cfg', None)
    yield
    check_pretrained_init(getattr(classifier, 'backbone', None))
    if 'Pretrained' not in str(init_cfg):
        for module, weights in loaded.items():
            module.load_state_dict(weights)


def transfer_head(
    content: dict, saved_classes: Classes, classifier: nn.Module, classes: Classes
) -> None:
    """Fit the head in a checkpoint's `content` to `classifier`, matching classes by name."""
    saved = content['state_dict']
    head = transfer_head_weights(saved, saved_classes, classifier, classes)
    saved_keys = {key for key in saved if key.startswith('head.')}
    if head.keys() == saved_keys and all(head[key] is saved[key] for key in head):
        return
    content['state_dict'] = {key: saved[key] for key in saved.keys() - saved_keys} | head
    content.pop('ema_state_dict', None)
    print_log(
        'The checkpoint has other classes or another head. A head of the same type keeps the '
        'weights of each class with the same name, and the rest starts afresh.',
        'current',
    )
