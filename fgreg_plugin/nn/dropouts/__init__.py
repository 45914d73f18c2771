"""The dropout variants that ACAD is compared with. configs/baselines/ gives their sources."""

from . import feature_maps, units  # noqa: F401
from .base import REGULARISERS, BernoulliDropout, Regulariser, Scheduled, attach, register

__all__ = ['REGULARISERS', 'BernoulliDropout', 'Regulariser', 'Scheduled', 'attach', 'register']
