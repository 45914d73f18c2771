"""The training loop that runs the backbone once, and fits the head on its cached features."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.optim import build_optim_wrapper
from mmengine.runner import EpochBasedTrainLoop
from mmpretrain.models import LinearClsHead
from mmpretrain.registry import LOOPS
from mmpretrain.structures import DataSample
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...checkpoints.checkpoint import CROSS_VALIDATION_KEY, serialize_cross_validation
from ...checkpoints.config_sanitizer import TRAINING_KEYS, remove_keys
from ...datasets import LabelledImages
from ...datasets.fast.cache import get_deterministic_prefix
from ...errors import ConfigError
from ...models import SPSMidLevelHead, TimmEncoder
from ..fast.loops import FastOptions
from ..fast.selection import parse_fast_options
from .cross_validation import MODEL_COUNT, CrossValidation
from .features import FeatureCache, FeatureExtractor
from .image_table import GIVEN_FOLD, build_image_table
from .linear_fits import LinearMap, fit_discriminant, split_linear_map
from .mid_ensemble import MidEnsemble

EMBEDDING, TOKENS = 0, 1  # the cached outputs
MIN_TOKEN_COUNT, POOLING_BATCH_SIZE = 8, 8
PROJECTION_IMAGE_COUNT, PROJECTION_TOKEN_COUNT = 1024, 24


def is_frozen_fit(config: Any) -> bool:
    """Return whether a config trains with `FrozenBackboneLoop`, which fits its head afresh."""
    return FrozenBackboneLoop.__name__ in str((config.get('train_cfg') or {}).get('type'))


def _find_unsupported_setting(runner: Any, dataset: Any) -> str | None:
    head = getattr(runner.classifier, 'head', None)
    if type(head) not in (SPSMidLevelHead, LinearClsHead):
        return f'the head {type(head).__name__}'
    if isinstance(head, SPSMidLevelHead):
        sps = head.classifier
        if len(sps.mid) > 1 or not isinstance(sps.high, nn.Linear) or sps.predict_from != 'fusion':
            return "the head's acad, num_mid_branches or predict_from"
    if not isinstance(dataset, LabelledImages):
        return f'the dataset {type(dataset).__name__}'
    transforms = dataset.pipeline.transforms[:-1]
    if others := transforms[len(get_deterministic_prefix(transforms)) :]:
        return f'the transform {type(others[0]).__name__}'
    hook_names = {type(hook).__name__ for hook in runner.hooks}
    if runner.classifier.data_preprocessor.batch_augments:
        return 'batch augmentations'
    return min(hook_names & {'AdversarialHook', 'EMAHook'}, default=None)


@LOOPS.register_module()
class FrozenBackboneLoop(EpochBasedTrainLoop):
    """Fits a linear or an SPS head on a frozen backbone, and cross-validates it in the same run.

    The backbone sees each image once. The epochs train SPS's mid-level filters on cached tokens,
    once for each fold and once on all images. The last layers are then set in closed form, as the
    blend of several linear classifiers that does best on the held-out folds. Each process of a
    distributed run fits the same head. A resumed run starts its epochs again, from the cache.

    Args:
        token_fraction: The random fraction of an image's tokens that a step sees.

    Attributes:
        cross_validation: The held-out logits, once the loop has run.
        validation_head: The head's weights as fitted without fold 0, unless the data has its own
            validation split.
    """

    _epoch: int
    _iter: int
    dataloader: Any

    def __init__(
        self, runner: Any, dataloader: Any, max_epochs: int, token_fraction: float = 0.25
    ) -> None:
        super().__init__(runner, dataloader, max_epochs)
        if setting := _find_unsupported_setting(runner, self.dataloader.dataset):
            raise ConfigError(
                f'This config fits its head on a frozen backbone, which cannot use {setting}. '
                'Train from `data` with `fine_tune`, and change the config of that run.'
            )
        if not 0 < token_fraction <= 1:
            raise ConfigError(f'token_fraction must be in (0, 1], got {token_fraction}.')
        self._token_fraction, self._head = token_fraction, runner.classifier.head
        self.dataloader = DataLoader(self.dataloader.dataset, self.dataloader.batch_size)
        self._max_iters = max_epochs * len(self.dataloader)
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):  # the head has no weights before the last epoch
                hook.interval, hook.save_last, hook.save_optimizer = -1, True, False
        self._ensemble: Any = None
        if isinstance(self._head, SPSMidLevelHead):
            sizes = self._head.in_channels[0], self._head.num_classes
            device = runner.classifier.data_preprocessor.device
            self._ensemble = MidEnsemble(MODEL_COUNT, *sizes).to(device)
            runner.optim_wrapper = build_optim_wrapper(self._ensemble, runner.optim_wrapper)
        self.validation_head: dict[str, Tensor] | None = None

    def _select_outputs(self, feats: Sequence[Tensor]) -> list[Tensor]:
        if self._ensemble is None:
            return [self._head.pre_logits(feats)]
        mid_map, embedding = self._head.select_features(feats)
        return [embedding, self._head.classifier.prepare_mid_map(mid_map).flatten(2).mT]

    def _cache_features(self) -> None:
        runner, table = self.runner, build_image_table(self.runner)
        options = parse_fast_options(runner.cfg.get('fast')) or FastOptions(False, cache_gb=0)
        pipeline = self.dataloader.dataset.pipeline
        self._extractor = FeatureExtractor(
            runner.classifier, pipeline, self._select_outputs, options
        )
        model = remove_keys(runner.cfg.to_dict()['model'], (*TRAINING_KEYS, 'head'))
        is_normalized = self._ensemble is not None and self._head.classifier.normalize_mid
        config = model, runner.cfg.get('data_preprocessor'), is_normalized
        paths = [sample.path for sample in table.samples]
        runner.logger.info(f'Running the backbone once on {len(paths):,} images.')
        self._cache = FeatureCache(self._extractor, paths, table.digests, config, runner.work_dir)
        embeddings = self._cache.read_output(EMBEDDING, range(len(paths)))
        self.cross_validation = CrossValidation(
            table, embeddings, get_probe_width(runner.classifier, embeddings)
        )
        self._mean_weights = self.cross_validation.train_weights.mean(1, keepdim=True)
        if self._ensemble:
            torch.manual_seed(runner.seed)  # so that a resumed run draws what the first one did
            self._ensemble.reset_parameters()
            indices = torch.randperm(len(self.dataloader.dataset))[:PROJECTION_IMAGE_COUNT].tolist()
            positions = self._draw_positions(len(indices), PROJECTION_TOKEN_COUNT)
            sample = self._cache.read_output(TOKENS, indices, positions)
            self._ensemble.fit_projection(sample.flatten(0, 1))

    def _read_tokens(self, indices: Sequence[int], positions: np.ndarray | None = None) -> Tensor:
        return self._cache.read_output(TOKENS, indices, positions).to(self._extractor.device)

    def _draw_positions(self, image_count: int, token_count: int) -> np.ndarray:
        scores = torch.rand(image_count, self._cache.shapes[TOKENS][0])
        return scores.topk(min(token_count, scores.shape[1]), sorted=False).indices.numpy()

    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook('before_train')
        if runner.cfg.get('load_from') and not runner.cfg.get('resume'):
            runner.logger.warning('load_from gives only the backbone: the head is fitted afresh.')
        self._cache_features()
        self._head.train()
        while self._epoch < self._max_epochs:
            runner.call_hook('before_train_epoch')
            order = torch.randperm(len(self.dataloader.dataset)).split(self.dataloader.batch_size)
            for batch_index, indices in enumerate(order if self._ensemble else ()):
                runner.call_hook('before_train_iter', batch_idx=batch_index, data_batch=None)
                outputs = {'loss': self._train_step(indices)}
                runner.call_hook('after_train_iter', batch_idx=batch_index, outputs=outputs)
                self._iter += 1
            if self._epoch + 1 == self._max_epochs:  # before the last checkpoint is saved
                self._fit_head()
            runner.call_hook('after_train_epoch')
            self._epoch += 1
        if runner.val_loop is not None:
            self._validate(runner.val_loop)
        runner.call_hook('after_train')
        return runner.model

    def _train_step(self, indices: Tensor) -> Tensor:
        results, device = self.cross_validation, self._extractor.device
        count = max(round(self._token_fraction * self._cache.shapes[TOKENS][0]), MIN_TOKEN_COUNT)
        positions = self._draw_positions(len(indices), count)
        tokens, sps = self._read_tokens(indices.tolist(), positions), self._head.classifier
        weights = results.train_weights[:, indices] / self._mean_weights
        labels = torch.from_numpy(results.table.labels)[indices].to(device)
        with self._extractor.use_autocast():
            features = self._ensemble.compute_features(tokens)
        noisy_features = sps.add_noise(features.expand(sps.repeats, -1, -1, -1))
        loss = self._ensemble.compute_loss(noisy_features, labels, weights.to(device))
        self.runner.optim_wrapper.update_params(loss)
        return loss.detach()

    @torch.no_grad()
    def _fit_head(self) -> None:
        results = self.cross_validation
        if self._ensemble:
            batches = torch.arange(len(results.embeddings)).split(POOLING_BATCH_SIZE)
            # Allocated at once: a small result after each large temporary would fragment the heap.
            shape = MODEL_COUNT, len(results.embeddings), self._head.in_channels[0]
            self._mid_features = torch.empty(shape)
            with self._extractor.use_autocast():
                for indices in batches:
                    tokens = self._read_tokens(indices.tolist())
                    self._mid_features[:, indices] = self._ensemble.compute_features(tokens).cpu()

            def get_features(index: int) -> Tensor:
                return torch.cat([results.embeddings, self._mid_features[index]], 1)

            # The filters share one scale, since standardizing each would amplify the idle ones.
            mid_width, high_width = self._head.in_channels
            fit_mid = partial(fit_discriminant, block_widths=mid_width)
            fit_joint = partial(fit_discriminant, block_widths=[1] * high_width + [mid_width])
            results.add_candidate('mid', get_features, fit_mid, first_column=high_width)
            results.add_candidate('joint', get_features, fit_joint)
        maps = results.blend()
        if (results.table.folds != GIVEN_FOLD).all():
            self._set_head(maps[0], 0)
            self.validation_head = deepcopy(self._head.state_dict(prefix='head.'))
        self._set_head(maps[-1], MODEL_COUNT - 1)

    def _set_head(self, linear_map: LinearMap, model_index: int) -> None:
        if self._ensemble is None:
            self._head.fc.load_state_dict(linear_map._asdict())
            return
        sps, (weight, bias) = self._head.classifier, self._ensemble.compute_filters(model_index)
        sps.mid[0].conv.load_state_dict({'weight': weight[..., None, None], 'bias': bias})
        results = self.cross_validation
        blocks = results.embeddings, self._mid_features[model_index]
        labels = torch.from_numpy(results.table.labels)
        parts = split_linear_map(linear_map, blocks, labels, results.train_weights[model_index])
        for layer, part in zip((sps.high, sps.mid[0].fc), parts):
            # Doubled, since SPS predicts from the mean of its two branches.
            layer.load_state_dict({'weight': 2 * part.weight, 'bias': 2 * part.bias})

    def _validate(self, loop: Any) -> None:
        """Give the validation's evaluator the held-out logits, without another backbone pass."""
        results, dataset = self.cross_validation, loop.dataloader.dataset
        rows = {sample.path: row for row, sample in enumerate(results.table.samples)}
        self.runner.call_hook('before_val')
        self.runner.call_hook('before_val_epoch')
        for index in loop.dataloader.sampler:
            info = dataset.get_data_info(index)
            scores = results.logits['model'][rows[info['img_path']]].softmax(0)
            sample = DataSample(metainfo={key: info[key] for key in ('img_path', 'sample_idx')})
            sample.set_gt_label(info['gt_label']).set_pred_score(scores)
            loop.evaluator.process([sample.set_pred_label(scores.argmax())])
        self.runner.call_hook('after_val_epoch', metrics=loop.evaluator.evaluate(len(dataset)))
        self.runner.call_hook('after_val')


class ValidationModelHook(Hook):
    """Saves the head that held out the drawn validation images, so that a test can use them."""

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        loop = runner.train_loop
        checkpoint[CROSS_VALIDATION_KEY] = serialize_cross_validation(
            runner.provenance.history,
            loop.dataloader.dataset.compute_split_record(),
            loop.validation_head,
        )


def get_probe_width(classifier: Any, embeddings: Tensor) -> int:
    """Return how many of an embedding's first entries are the backbone's usual output."""
    backbone = classifier.backbone
    has_mid_token = isinstance(backbone, TimmEncoder) and backbone.with_mid_token
    return embeddings.shape[1] // (2 if has_mid_token else 1)
