"""`add_head` and `extract_features`: the heads on any config, and a model's embeddings."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from .. import models
from ..checkpoints import CheckpointSource
from ..errors import UsageError, check_counts
from ..inference import TrainedModel, load
from ..runtime.prediction import ImageSource, iterate_images
from ..training.config_files import ConfigSource, read_config


def add_head(config: ConfigSource, method: str, **head_options: Any) -> Config:
    """Return a copy of a config with ACAD, SPS or both in place of its head.

    One trial pass finds the backbone's last two stages. The loss, Mixup, hooks, optimizer and
    pretrained weights stay, and the result works with MMPretrain's own scripts.

    Args:
        config: A file, a shipped config's name, 'mmpretrain::PATH', or a `Config`, which is copied.
        method: 'acad', 'sps' or 'acad+sps'.
        **head_options: Options of the head, such as `num_classes`; and `input_shape`, the
            (C, H, W) of the trial pass, if the config's pipeline does not show it.

    Example:
        >>> config = add_head('mmpretrain::convnext/convnext-tiny_32xb128_in1k.py', 'sps')
        >>> config.dump('convnext_sps.py')
    """
    source = config if isinstance(config, Config) else read_config(config, keep_class_count=True)
    return models.add_head(source, method, **head_options)


def extract_features(
    model: TrainedModel | CheckpointSource,
    images: Tensor | ImageSource | Iterable[ImageSource],
    batch_size: int = 32,
) -> Tensor:
    """Return embeddings (N, n) on the CPU: the pooled last features, before the head.

    Args:
        model: A model from `load`, which runs on its device; or a checkpoint.
        images: Images as `predict` takes them, or floats (N, C, H, W) in [0, 1].
        batch_size: The number of images in one pass.

    Example:
        >>> first, second = extract_features('model.pth', ['a.jpg', 'bird.jpg'])
        >>> similarity = torch.cosine_similarity(first, second, dim=0)
    """
    check_counts(batch_size=batch_size)
    trained = model if isinstance(model, TrainedModel) else load(model)
    if isinstance(images, Tensor):
        return models.extract_features(trained, images, batch_size)
    embeddings = []
    for batch in batched(map(trained.preprocess, iterate_images(images)), batch_size):
        is_uniform = len({image.shape for image in batch}) == 1
        for inputs in [torch.stack(batch)] if is_uniform else [image[None] for image in batch]:
            embeddings.append(models.extract_features(trained, inputs, batch_size))
    if not embeddings:
        raise UsageError('`images` is empty.')
    return torch.cat(embeddings)
