"""Rejects a batch size with which training would do nothing, or fail after its first epoch."""

from copy import deepcopy
from typing import Any

import torch

from ..errors import ConfigError


@torch.no_grad()
def check_training_batches(classifier: Any, loader: Any) -> None:
    """Raise if `loader` has no batch, or ends with one image that batch norm cannot train on."""
    if not len(loader):
        raise ConfigError(
            f'The {len(loader.dataset)} training images fill no batch of {loader.batch_size} '
            'for each process. Lower train_dataloader.batch_size.'
        )
    if not loader.batch_size or loader.drop_last or (len(loader.sampler) - 1) % loader.batch_size:
        return
    model = deepcopy(classifier).train()
    try:
        with torch.random.fork_rng([]):
            model(model.data_preprocessor(loader.collate_fn([loader.dataset[0]]))['inputs'])
    except Exception as error:  # any other fault is reported by the first step
        if 'more than 1 value per channel' in str(error):
            raise ConfigError(
                'The last training batch has one image, on which batch norm cannot train. Set '
                'train_dataloader.drop_last=True, or another train_dataloader.batch_size.'
            ) from error
