"""The options of adversarial training, and its loss: the classifier's, on attacked images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from mmengine.utils.dl_utils.parrots_wrapper import _BatchNorm
from torch import Tensor, nn

from ...attacks.ball import parse_eps
from ...attacks.pgd import compute_divergence, run_madry_pgd, run_n_fgsm, run_trades_pgd
from ...errors import UsageError
from ...models import PixelModel, compute_logits
from ...optimization.frozen_model import create_optimized_copy
from ...optimization.isolation import disable_tf32

METHOD_OPTIONS = dict(
    nfgsm=('noise',), pgd=('steps', 'step_size'), trades=('steps', 'step_size', 'beta')
)
TOTAL_STEP_SIZE = 2.5  # of all steps, in units of eps: a little over the ball's diameter


@dataclass(frozen=True)
class AdversarialConfig:
    """The options of `AdversarialHook`.

    Args:
        eps: The L-inf radius in pixel units, such as '2/255' or 0.03.
        method: 'nfgsm', 'pgd' or 'trades'.
        noise: N-FGSM's uniform noise, in units of `eps`.
        steps: The number of steps of PGD and TRADES.
        step_size: Their size in units of `eps`. By default 2.5 / steps.
        beta: The weight of TRADES's divergence.
        warmup: The fraction of training over which the radius grows from 0 to eps.
        held_out: The number of training images for the probe. By default a tenth, at most 500.
    """

    eps: float
    method: str = 'nfgsm'
    noise: float = 2.0
    steps: int = 10
    step_size: float = 0.25
    beta: float = 6.0
    warmup: float = 0.0
    held_out: int | None = None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        options = {name: value for name, value in options.items() if value is not None}
        types = {field.name: field.type for field in fields(cls)}
        if unknown := options.keys() - types:
            raise _create_error(f'has no option {min(unknown)}. It has {", ".join(types)}')
        if not (eps := parse_eps(options.pop('eps', 0))):
            raise _create_error('needs an eps above 0, such as 2/255')
        method = options.pop('method', cls.method)
        if method not in tuple(METHOD_OPTIONS):
            raise _create_error(f'needs a method among {", ".join(METHOD_OPTIONS)}, got {method!r}')
        for name, value in options.items():
            if name not in (*METHOD_OPTIONS[method], 'warmup', 'held_out'):
                raise _create_error(f'does not use {name} with method={method!r}')
            is_integer = types[name] is not float
            expected = 'an integer' if is_integer else 'a number'
            if type(value) not in ((int,) if is_integer else (int, float)) or not 0 <= value < 1e9:
                raise _create_error(f'needs {expected} for {name}, got {value!r}')
        if 0 in (options.get('steps'), options.get('step_size')) or options.get('warmup', 0) > 1:
            raise _create_error('needs steps and step_size above 0, and a warmup of at most 1')
        options.setdefault('step_size', TOTAL_STEP_SIZE / options.get('steps', cls.steps))
        return cls(eps, method, **options)


def _create_error(reason: str) -> UsageError:
    return UsageError(f'Adversarial training {reason}.')


@contextmanager
def _disable_flag(owners: list[Any], flag: str) -> Iterator[None]:
    owners = [owner for owner in owners if getattr(owner, flag, False)]
    try:
        for owner in owners:
            setattr(owner, flag, False)
        yield
    finally:
        for owner in owners:
            setattr(owner, flag, True)


def _disable_dropout(model: nn.Module) -> Any:
    """Put all but the batch norms in eval mode, since dropout weakens an attack."""
    modules = [module for module in model.modules() if not isinstance(module, _BatchNorm)]
    return _disable_flag(modules, 'training')


def _get_targets(data_samples: list[Any]) -> Tensor:
    if 'gt_score' in data_samples[0]:
        return torch.stack([sample.gt_score for sample in data_samples])
    return torch.cat([sample.gt_label for sample in data_samples])


class AdversarialLoss:
    """Replaces `ImageClassifier.loss`.

    An attack differentiates only with respect to the images, so it writes no weight gradient for
    ACAD to capture or for DDP to average.

    Attributes:
        eps: The radius of the next batch.
        in_bf16: Whether the last batch was attacked in bf16.
    """

    def __init__(self, classifier: Any, config: AdversarialConfig) -> None:
        self._classifier, self._config, self.eps = classifier, config, config.eps
        self._original_loss, self._model = classifier.loss, PixelModel(classifier)
        self.in_bf16 = False

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # the classifier is copied only to be attacked or evaluated

    def __call__(self, inputs: Tensor, data_samples: list[Any]) -> dict[str, Tensor]:
        attacked = self._attack_inputs(inputs, _get_targets(data_samples))
        if self._config.method == 'trades':
            return self._compute_trades_loss(inputs, attacked, data_samples)
        return self._original_loss(attacked, data_samples)

    @torch.compiler.disable
    def _attack_inputs(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Attack normalized inputs in pixel units, and normalize the result."""
        preprocessor, device = self._classifier.data_preprocessor, inputs.device.type
        mean, std = getattr(preprocessor, 'mean', 0), getattr(preprocessor, 'std', 1)
        images = ((inputs * std + mean) / 255).clamp_(0, 1)
        # Without a loss scale, fp16 would round the images' gradient to zero.
        self.in_bf16 = (
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        )
        with torch.autocast(device, torch.bfloat16, enabled=self.in_bf16):
            attacked = self._attack_images(images, targets)
        return torch.empty_like(inputs).copy_((attacked * 255 - mean) / std)  # in their layout

    def _attack_images(self, images: Tensor, targets: Tensor) -> Tensor:
        config, classifier = self._config, self._classifier
        if config.method == 'nfgsm':
            with (
                _disable_dropout(classifier),
                _disable_flag(list(classifier.parameters()), 'requires_grad'),
                _disable_flag(list(classifier.modules()), 'with_cp'),  # which breaks autograd.grad
            ):
                return run_n_fgsm(self._model, images, targets, self.eps, noise=config.noise)
        # Over several steps, folding the batch norms saves more time than the copy takes.
        with (
            torch.no_grad(),
            torch.autocast(images.device.type, enabled=False),
            disable_tf32(images.device),
            _disable_flag(list(classifier.modules()), 'training'),
        ):
            forward = create_optimized_copy(self._model, images[:1], self._model(images[:1]))
        steps: dict[str, Any] = dict(steps=config.steps, step_size=config.step_size)
        if config.method == 'pgd':
            return run_madry_pgd(forward, images, targets, self.eps, **steps)
        return run_trades_pgd(forward, images, self.eps, **steps)

    def _compute_trades_loss(
        self, inputs: Tensor, attacked: Tensor, data_samples: list[Any]
    ) -> dict[str, Tensor]:
        """Return the clean loss and the weighted divergence (Zhang et al., 2019, Eq. 6)."""
        classifier, head = self._classifier, self._classifier.head
        features: list[Any] = []

        def record_features(*args: Any, **kwargs: Any) -> Any:
            features.append(type(classifier).extract_feat(classifier, *args, **kwargs))
            return features[-1]

        classifier.extract_feat = record_features  # so that the clean pass is not repeated
        try:
            losses = self._original_loss(inputs, data_samples)
        finally:
            del classifier.extract_feat
        pair = features[0], classifier.extract_feat(attacked)
        with _disable_dropout(classifier):  # or the term would measure two dropout masks
            clean_logits, logits = (compute_logits(head, feats) for feats in pair)
        losses['loss_trades'] = self._config.beta * compute_divergence(clean_logits, logits).mean()
        return losses
