import json

import numpy as np
from PIL import Image

from fgreg_plugin import train_model

TINY_OPTIONS = {
    'model.backbone.pretrained': False,
    'log_level': 'ERROR',
    'fast.bf16': False,
    **{f'{stage}_dataloader.dataset.serialize_data': False for stage in ('train', 'val', 'test')},
}


def create_images(root, seed, count=10, prefix=''):
    """Write `count` smooth random images for each of three classes."""
    random = np.random.default_rng(seed)
    for label in ('auk', 'tit', 'wren'):
        (root / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
            image.resize((40, 32), Image.BICUBIC).save(root / label / f'{prefix}{index}.png')
    return root


def train_tiny(data, work_dir, cfg_options=(), **options):
    options = dict(method='plain', backbone='test_resnet', size=32, epochs=1) | options
    cfg_options = TINY_OPTIONS | dict(cfg_options)
    return train_model(data=data, work_dir=work_dir, cfg_options=cfg_options, **options)


def read_names(work_dir, split):
    records = json.loads((work_dir / 'split.json').read_text())
    return sorted(name for name, record in records.items() if record[0] == split)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob('*') if path.is_file()}
