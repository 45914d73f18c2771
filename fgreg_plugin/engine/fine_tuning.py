"""Initial backbone weights, layer-wise learning rates and warm-up for fine-tuning."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import DefaultOptimWrapperConstructor, LinearLR
from mmpretrain.registry import HOOKS, OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS

from ..errors import ConfigError
from ..models import TimmEncoder, load_backbone_weights


@HOOKS.register_module()
class BackboneWeightsHook(Hook):
    """Loads any backbone's initial weights from `source`, unless the run has a checkpoint.

    Unlike a 'Pretrained' `init_cfg`, it finds the keys' prefix, and raises if they do not fit.
    """

    priority = 'VERY_HIGH'

    def __init__(self, source: str) -> None:
        self.source, self._has_checkpoint = source, False

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._has_checkpoint = True

    def before_train(self, runner: Any) -> None:
        if not self._has_checkpoint:
            model = runner.model.module if is_model_wrapper(runner.model) else runner.model
            load_backbone_weights(model.backbone, self.source)
            runner.logger.info(f'Loaded the backbone from {self.source}')


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerRates(DefaultOptimWrapperConstructor):
    """Assigns layer-wise learning rates to a `TimmEncoder`; without pretraining, the base rate.

    `paramwise_cfg` holds factors on the optimizer's rate: `head_mult` for all that follows the
    backbone, and `pretrained_mult` for its last layer. From there the rate decays geometrically,
    to `first_layer_mult` times that.
    """

    def add_params(self, params: list[dict], module: Any, **_: Any) -> None:  # type: ignore[override]
        if not isinstance(module.backbone, TimmEncoder):
            raise ConfigError(
                "optim_wrapper's constructor LayerRates needs a TimmEncoder backbone."
            )
        factors, layers = self.paramwise_cfg, module.backbone.group_layers()
        for index, layer in enumerate(layers):
            factor = 1.0
            if module.backbone.pretrained:
                depth = (len(layers) - 1 - index) / max(len(layers) - 1, 1)
                factor = factors['pretrained_mult'] * factors['first_layer_mult'] ** depth
            if trainable := [weight for weight in layer if weight.requires_grad]:
                params.append(dict(params=trainable, lr=self.base_lr * factor))
        backbone_weights = set(module.backbone.parameters())
        head_weights = [weight for weight in module.parameters() if weight not in backbone_weights]
        params.append(dict(params=head_weights, lr=self.base_lr * factors['head_mult']))


@PARAM_SCHEDULERS.register_module()
class WarmUpLR(LinearLR):
    """Increases the rate linearly from nearly 0 over the fraction `share` of all steps.

    It needs `by_epoch=False`, for which the runner gives the number of steps as `end`.
    """

    def __init__(self, optimizer: Any, *, share: float, end: int, by_epoch: bool) -> None:
        steps = max(round(share * end), 2)  # with one step, LinearLR keeps the initial rate
        super().__init__(optimizer, start_factor=1 / steps, end=steps, by_epoch=by_epoch)
