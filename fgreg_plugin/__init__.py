"""ACAD and SPS for MMPretrain. Importing this package registers all of its parts."""

from .runtime import telemetry  # noqa: F401  (before any library that has telemetry)

# isort: split
from . import patches  # noqa: F401  (it decides how MMPretrain is imported)

# isort: split
from . import datasets, evaluation  # noqa: F401
from .apis import (
    add_head,
    attack_model,
    clear_cache,
    compare_methods,
    evaluate_model,
    explain_images,
    export_model,
    extract_features,
    measure_explanations,
    plot_training,
    predict_files,
    train_model,
)
from .checkpoints import Checkpoint
from .engine import ACADHook, FGRegRunner
from .errors import UsageError
from .inference import TrainedModel, load, predict
from .models import ACADClsHead, PixelModel, SPSMidLevelHead, create_model
from .nn.connection import connect_acad
from .robustness import RobustnessReport, evaluate_robustness

__all__ = [
    'ACADClsHead',
    'ACADHook',
    'Checkpoint',
    'FGRegRunner',
    'PixelModel',
    'RobustnessReport',
    'SPSMidLevelHead',
    'TrainedModel',
    'UsageError',
    'add_head',
    'attack_model',
    'clear_cache',
    'compare_methods',
    'connect_acad',
    'create_model',
    'evaluate_model',
    'evaluate_robustness',
    'explain_images',
    'export_model',
    'extract_features',
    'load',
    'measure_explanations',
    'plot_training',
    'predict',
    'predict_files',
    'train_model',
]
