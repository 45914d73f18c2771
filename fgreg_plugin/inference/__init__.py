"""Uses a checkpoint on its own: loading, prediction and export."""

from ..runtime.prediction import Prediction
from .loading import TrainedModel, load
from .prediction import predict

__all__ = ['Prediction', 'TrainedModel', 'load', 'predict']
