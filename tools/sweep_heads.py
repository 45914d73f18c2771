#!/usr/bin/env python
"""Put each head on one config of every single-label family of MMPretrain, and on timm's families.

A case passes if `add_head` keeps the config's hooks, loss and Mixup, a training step gives a
gradient to 99% of the backbone's trainable parameters, and the saved checkpoint alone predicts
the model's logits. Weights are random, and nothing is downloaded.

    tools/sweep_heads.py --out sweep.jsonl          # everything; run it again to resume
    tools/sweep_heads.py --out sweep.jsonl vgg timm:resnet18 my_config.py
"""

import argparse
import inspect
import json
import logging
import warnings
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fgreg_plugin  # isort: skip  (first: it decides how MMPretrain is imported)
import mmpretrain
import numpy as np
import timm
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from PIL import Image

from fgreg_plugin.checkpoints.config_sanitizer import remove_keys
from fgreg_plugin.errors import ConfigError, UsageError, get_first_line
from fgreg_plugin.models import add_head
from fgreg_plugin.models.head_config import HEAD_METHODS
from fgreg_plugin.models.trial import list_input_shapes
from fgreg_plugin.nn import set_progress

CONFIG_ROOT = Path(mmpretrain.__file__).parent / '.mim' / 'configs'
SMALL_SIZE = 96
TIMM_MODELS = (
    *('resnet10t', 'resnetv2_18', 'densenet121', 'inception_v3', 'vgg11', 'regnety_002', 'dla34'),
    *('efficientnet_b0', 'mobilenetv3_small_050', 'mobilenetv4_conv_small', 'ghostnet_050'),
    *('repvgg_a0', 'hrnet_w18_small', 'convnext_atto', 'mambaout_femto', 'poolformer_s12'),
    *('vit_tiny_patch16_224', 'deit_tiny_distilled_patch16_224', 'eva02_tiny_patch14_224'),
    *('cait_xxs24_224', 'xcit_nano_12_p16_224', 'pit_ti_224', 'swin_tiny_patch4_window7_224'),
    *('pvt_v2_b0', 'hiera_tiny_224', 'maxvit_pico_rw_256', 'mobilevit_xxs', 'levit_128s'),
    *('edgenext_xx_small', 'resmlp_12_224'),
)


def find_family_configs() -> dict[str, Path]:
    """Return the single-label config with the fewest FLOPs in each of MMPretrain's families."""
    mmpretrain.ModelHub._register_mmpretrain_models()
    flops = {
        Path(str(model.config)).resolve(): model.metadata.flops
        for model in mmpretrain.ModelHub._models_dict.values()
        if model.config and model.metadata
    }
    configs = {}
    for directory in sorted(CONFIG_ROOT.glob('[a-z]*/')):
        files = sorted(directory.rglob('*.py'))
        for file in sorted(files, key=lambda file: flops.get(file.resolve()) or float('inf')):
            with suppress(Exception):  # some need MMDetection, and some are broken
                model = Config.fromfile(file, format_python_code=False).model
                head_type = model.type == 'ImageClassifier' and model.head.type
                if head_type and not head_type.startswith(('MultiLabel', 'CSRA')):
                    configs[directory.name] = file
                    break
    return configs


def make_timm_config(name: str) -> Config:
    """Return a config for `TIMMBackbone`, so that the stages must be found by the trial pass."""
    size = timm.get_pretrained_cfg(name).input_size[-1]
    pipeline = [dict(type='Resize', scale=size)]
    backbone = dict(type='TIMMBackbone', model_name=name)
    head = dict(type='LinearClsHead', num_classes=10)
    return Config(
        dict(
            model=dict(type='ImageClassifier', backbone=backbone, head=head),
            test_dataloader=dict(dataset=dict(type='CustomDataset', pipeline=pipeline)),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        )
    )


def resize_config(config: Config, size: int | None) -> Config:
    """Return a copy without pretrained weights, for images of `size` or else its own size."""
    config = deepcopy(config)
    config.model.backbone = remove_keys(config.model.backbone, ['init_cfg'])
    backbone = config.model.backbone
    option = inspect.signature(MODELS.get(backbone.type)).parameters.get('img_size')
    if size and backbone.type == 'TIMMBackbone':
        if timm.get_pretrained_cfg(backbone.model_name).fixed_input_size:
            backbone.img_size = size
    elif size and (option or 'img_size' in backbone):
        backbone.img_size = (size, size) if option and isinstance(option.default, tuple) else size
    size = size or list_input_shapes(config)[0][-1]
    loader = dict(type='LoadImageFromFile', color_type='color')
    if list_input_shapes(config)[0][0] == 1:
        loader['color_type'] = 'grayscale'
    pipeline = [loader, dict(type='Resize', scale=(size, size)), dict(type='PackInputs')]
    config.test_dataloader = dict(dataset=dict(type='CustomDataset', pipeline=pipeline))
    return config


def check_settings_kept(original: Config, config: Config) -> None:
    hooks = list(original.get('custom_hooks') or ())
    assert list(config.get('custom_hooks') or ())[: len(hooks)] == hooks, 'a hook was lost'
    assert config.get('optim_wrapper') == original.get('optim_wrapper'), 'the optimizer changed'
    assert config.model.get('train_cfg') == original.model.get('train_cfg'), 'Mixup changed'
    assert config.model.head.get('loss') == original.model.head.get('loss'), 'the loss changed'


def take_step(model: Any, config: Config) -> float:
    """Train one step, and return the fraction of trainable backbone parameters with a gradient."""
    wrapper_config = config.get('optim_wrapper') or dict(optimizer=dict(type='SGD', lr=0.01))
    wrapper = build_optim_wrapper(model, dict(wrapper_config, type='OptimWrapper'))
    for group in wrapper.optimizer.param_groups:
        group['lr'] *= 1e-3  # as in a warm-up
    connection = fgreg_plugin.connect_acad(model, wrapper.optimizer)
    set_progress(model, 1.0)
    inputs = torch.randint(256, (2, *list_input_shapes(config)[0]), dtype=torch.uint8)
    samples = [DataSample().set_gt_label(label) for label in range(2)]
    data = model.data_preprocessor(dict(inputs=inputs, data_samples=samples), True)
    feats = model.extract_feat(data['inputs'])
    weights = [weight for weight in model.backbone.parameters() if weight.requires_grad]
    assert not weights or all(feat.requires_grad for feat in feats), 'a feature has no gradient'
    loss, _ = model.parse_losses(model.head.loss(feats, data['data_samples']))
    assert loss.isfinite(), 'the loss is not finite'
    loss.backward()
    assert all(weight.grad is not None for weight in model.head.parameters()), 'unused head weight'
    connection.before_clipping()
    # Batch norm over two images of 1x1 maps gives gradients of 1e6, and a step would diverge.
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    wrapper.optimizer.step()
    reached_count = sum(weight.numel() for weight in weights if weight.grad is not None)
    return reached_count / sum(weight.numel() for weight in weights) if weights else 1.0


def check_checkpoint(model: Any, config: Config, directory: Path) -> None:
    """Check that the checkpoint alone gives the model's logits for an image file."""
    checkpoint, image = directory / 'model.pth', directory / 'image.png'
    torch.save(dict(state_dict=model.state_dict(), meta=dict(cfg=config.pretty_text)), checkpoint)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype='u1')).save(
        image
    )
    loaded = fgreg_plugin.load(checkpoint)
    model.eval()
    with torch.no_grad():
        inputs = model.data_preprocessor(dict(inputs=loaded.preprocessing(image)[None]))['inputs']
        expected, _ = model.head.prediction_logits(model.extract_feat(inputs))
        actual = loaded(loaded.preprocess(image)[None])
    # Logits, since those of a random network can be so large that rounding moves its scores.
    scale = float(expected.abs().max())
    assert (actual - expected).abs().max() <= 1e-4 * scale, f'logits of up to {scale:.3g} differ'


def run_case(original: Config, method: str, size: int | None = SMALL_SIZE) -> dict[str, Any]:
    """Return the outcome for one config and method: 'passed', 'refused' or 'failed'."""
    try:
        try:
            resized = resize_config(original, size)
            config = add_head(resized, method, input_shape=list_input_shapes(resized)[0])
        except ConfigError:  # the backbone may need its own input size
            config = add_head(resize_config(original, None), method)
    except UsageError as error:
        return dict(outcome='refused', reason=str(error))
    record = {key: config.model.get(key) for key in ('mid_layer', 'last_layer')}
    record |= dict(in_channels=config.model.head.in_channels, shape=list_input_shapes(config)[0])
    try:
        check_settings_kept(original, config)
        torch.manual_seed(0)
        config.model.setdefault('data_preprocessor', config.get('data_preprocessor'))
        model = MODELS.build(deepcopy(config.model))
        model.init_weights()
        model.train()
        record['gradient_fraction'] = fraction = take_step(model, config)
        assert fraction >= 0.99, f'{fraction:.1%} of the backbone has a gradient'
        with TemporaryDirectory() as directory:
            check_checkpoint(model, config, Path(directory))
    except Exception as error:
        reason = f'{type(error).__name__}: {get_first_line(error)}'
        return dict(outcome='failed', reason=reason) | record
    return dict(outcome='passed') | record


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument('names', nargs='*', help='families, timm:NAME or config files; default all')
    parser.add_argument('--out', type=Path, required=True, help='one JSON line for each case')
    parser.add_argument('--methods', nargs='+', choices=HEAD_METHODS, default=HEAD_METHODS)
    parser.add_argument('--size', type=int, default=SMALL_SIZE, help="0 for each config's own")
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    logging.disable(logging.WARNING)
    init_default_scope('mmpretrain')
    families = find_family_configs()
    names = args.names or [*families, *(f'timm:{name}' for name in TIMM_MODELS)]
    lines = args.out.read_text().splitlines() if args.out.exists() else []
    records = {(record['name'], record['method']): record for record in map(json.loads, lines)}
    for name in names:
        for method in args.methods:
            if records.get((name, method), {}).get('outcome') == 'passed':
                continue
            if name.startswith('timm:'):
                config = make_timm_config(name.removeprefix('timm:'))
            else:
                config = Config.fromfile(families.get(name, name), format_python_code=False)
            record = dict(name=name, method=method, config=Path(config.filename or name).name)
            records[name, method] = record = record | run_case(config, method, args.size)
            with args.out.open('a') as file:
                print(json.dumps(record), file=file)
            print(name, method, record['outcome'], record.get('reason', ''), flush=True)
    for method in args.methods:
        counts = Counter(records[name, method]['outcome'] for name in names)
        print(f'{method}:', ', '.join(f'{count} {outcome}' for outcome, count in counts.items()))
    return any(records[n, m]['outcome'] == 'failed' for n in names for m in args.methods)


if __name__ == '__main__':
    raise SystemExit(main())
