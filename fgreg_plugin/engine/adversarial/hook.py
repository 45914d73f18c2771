"""`AdversarialHook`, which installs the adversarial loss and keeps the most robust checkpoint."""

import math
from pathlib import Path
from typing import Any

from mmengine.dist import get_world_size
from mmengine.hooks import EMAHook
from mmengine.runner import IterBasedTrainLoop
from mmpretrain.models import ClsHead, ImageClassifier
from mmpretrain.registry import HOOKS

from ...datasets.common import get_inner_datasets
from ...errors import UsageError
from ...models import PixelModel
from ..diagnostics.history import log_scalars
from ..extension_points import TrainingDataHook
from .objective import AdversarialConfig, AdversarialLoss
from .probe import run_probe, split_dataset

BEST_FILE = 'best_robust.pth'
BEST_SCORE_KEY = 'best_robust'  # in the message hub, which a resumed run restores
SCORE_TOLERANCE = 2  # in images: too small a lead to prefer an earlier checkpoint


def _get_best_score(runner: Any, conditions: tuple[float, int]) -> int:
    """Return the saved score, or 0 if the radius or image count changed, or the file is gone."""
    previous, score = runner.message_hub.get_info(BEST_SCORE_KEY, (None, 0))
    return score if previous == conditions and Path(runner.work_dir, BEST_FILE).is_file() else 0


@HOOKS.register_module()
class AdversarialHook(TrainingDataHook):
    """Trains on attacked images, probes held-out ones, and keeps the most robust checkpoint.

    Args:
        **options: The fields of `AdversarialConfig`.
    """

    priority = 80  # after the EMA and the scheduler have stepped, and before CheckpointHook

    def __init__(self, **options: Any) -> None:
        self.config = AdversarialConfig.from_options(options)
        self.held_out: Any = None

    def before_build_train_loop(self, runner: Any) -> None:
        if sum(isinstance(hook, AdversarialHook) for hook in runner.hooks) > 1:
            raise UsageError('There are two AdversarialHooks. Remove the one in custom_hooks.')
        loader = runner._train_dataloader
        if self.config.held_out == 0 or not isinstance(loader, dict):
            return
        test_loader = runner.cfg.get('test_dataloader') or runner.cfg.get('val_dataloader')
        pipeline = test_loader and get_inner_datasets(test_loader['dataset'])[0].get('pipeline')
        dataset, self.held_out = split_dataset(loader['dataset'], self.config.held_out, pipeline)
        runner._train_dataloader = loader = {
            **loader,
            'dataset': dataset,
        }  # the config is unchanged
        if loader.get('drop_last') and not isinstance(dataset, dict):  # or no batch may remain
            shard_size = math.ceil(len(dataset) / get_world_size())
            loader['batch_size'] = min(loader['batch_size'], shard_size)

    def before_train(self, runner: Any) -> None:
        if self.held_out is None and self.config.held_out != 0:
            raise UsageError(
                "The adversarial probe needs runner_type = 'FGRegRunner' and a train_dataloader "
                'given as a config, or else held_out=0.'
            )
        classifier = getattr(runner.model, 'module', runner.model)
        head = getattr(classifier, 'head', None)
        if not isinstance(classifier, ImageClassifier) or not isinstance(head, ClsHead):
            raise UsageError(
                'Adversarial training needs an ImageClassifier with a single-label head.'
            )
        PixelModel(classifier).convert_pipeline_output(
            runner.train_dataloader.dataset[0]['inputs']
        )  # checks
        vars(classifier).pop('loss', None)  # left by a run that failed
        self._classifier, self._loss = classifier, AdversarialLoss(classifier, self.config)
        classifier.loss = self._loss
        runner.logger.info(
            f'Adversarial training with {self.config.method} at L-inf {self.config.eps:.4g}. '
            f'{len(self.held_out or ())} training images are held out for the probe.'
        )

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        warmup_iters = max(self.config.warmup * runner.max_iters, 1)
        self._loss.eps = self.config.eps * min((runner.iter + 1) / warmup_iters, 1)

    def after_train_iter(self, runner: Any, batch_idx: int, **batch: Any) -> None:
        loop = runner.train_loop
        if isinstance(loop, IterBasedTrainLoop) and (
            self.every_n_train_iters(runner, loop.val_interval) or self.is_last_train_iter(runner)
        ):
            self._run_probe(runner, by_epoch=False)

    def after_train_epoch(self, runner: Any) -> None:
        if not isinstance(runner.train_loop, IterBasedTrainLoop):
            self._run_probe(runner, by_epoch=True)

    def after_train(self, runner: Any) -> None:
        del self._classifier.loss

    def _run_probe(self, runner: Any, *, by_epoch: bool) -> None:
        if self.held_out is None:
            return
        unit, step = ('epoch', runner.epoch + 1) if by_epoch else ('iteration', runner.iter + 1)
        ema_models = [hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook)]
        saved_model = ema_models[0] if ema_models else self._classifier
        batch_size = runner.train_dataloader.batch_size or 16
        eps, bf16 = self.config.eps, self._loss.in_bf16
        result = run_probe(saved_model, self.held_out, eps, batch_size, bf16=bf16)
        scores, conditions = result.percentages, (eps, result.image_count)
        if runner.rank == 0:
            log_scalars(runner, {f'probe/{name}': score for name, score in scores.items()}, step)
        best = max(_get_best_score(runner, conditions), result.pgd_count)
        is_best = result.pgd_count >= best - SCORE_TOLERANCE
        runner.logger.info(
            f'Probe after {unit} {step}, on {result.image_count} held-out images: '
            f'clean {scores["clean"]:.1f}, FGSM {scores["fgsm"]:.1f}, PGD-10 {scores["pgd"]:.1f}'
            + (f'. Saved as {BEST_FILE}' if is_best else '')
        )
        if is_best:
            runner.message_hub.update_info(BEST_SCORE_KEY, (conditions, best))
            atomic = {'backend': 'atomic_local'}
            runner.save_checkpoint(
                runner.work_dir, BEST_FILE, by_epoch=by_epoch, backend_args=atomic
            )
        if result.shows_catastrophic_overfitting:
            runner.logger.warning(
                'Catastrophic overfitting: the model is robust to one step, but not ten. '
                f"{BEST_FILE} keeps its most robust state. Raise the noise, or use method='pgd'."
            )
