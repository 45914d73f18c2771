"""Patches that let MMPretrain's configs run unchanged, and be saved and read back."""

import mmcv
import numpy as np
from mmcv.transforms.utils import cache_randomness
from mmengine.config import Config
from mmpretrain import evaluation
from mmpretrain.datasets import transforms
from mmpretrain.registry import METRICS, TRANSFORMS

format_config_upstream = Config.pretty_text.fget


def _format_config(config: Config) -> str:
    """Escape `{{`, which MMEngine would treat as a template when it reads the saved config."""
    # Formatting takes half a second with 1,000 class names, and runs for every checkpoint.
    cache_key, text = vars(config).get('_formatted', ('', ''))
    if cache_key != repr(config):
        # Two braces in a row occur only inside a string, such as a class name.
        text = format_config_upstream(config).replace('{{', r'{\x7b')
        vars(config)['_formatted'] = repr(config), text
    return text


Config.pretty_text = property(_format_config)


@METRICS.register_module(force=True)
class Accuracy(evaluation.Accuracy):
    """Omit each `topk` above the class count in a Runner's loops, which set `dataset_meta`."""

    topk: tuple[int, ...]

    def compute_metrics(self, results: list) -> dict:
        if self.dataset_meta is not None and 'pred_score' in results[0]:
            self.topk = tuple(k for k in self.topk if k <= len(results[0]['pred_score'])) or (1,)
        return super().compute_metrics(results)


class _HueShift(float):
    """A hue shift that wraps around when MMCV scales it to a byte, where numpy 2 would raise."""

    def __mul__(self, level_count: float) -> float:
        return int(float(self) * level_count) % 256


try:
    mmcv.adjust_hue(np.zeros((1, 1, 3), np.uint8), -0.1, backend='cv2')
except OverflowError:  # upstream MMCV, not the fork

    @TRANSFORMS.register_module(force=True)
    class ColorJitter(transforms.ColorJitter):
        @cache_randomness
        def _rand_params(self) -> tuple:
            *other_params, hue = super()._rand_params()
            return (*other_params, None if hue is None else _HueShift(hue))
