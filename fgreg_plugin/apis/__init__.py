"""The Python API. Each `fgreg` command calls one of these functions, and prints its result."""

from ..datasets.fast.cache import ClearedCache, clear_cache
from .compare import ComparisonResult, compare_methods
from .deploy import ExportedFile, export_model, predict_files
from .evaluate import EvaluationResult, attack_model, evaluate_model
from .explain import GalleryResult, MeasurementResult, explain_images, measure_explanations
from .heads import add_head, extract_features
from .plot import TrainingPlot, plot_training
from .train import TrainingResult, run_demo, train_model

__all__ = [
    'ClearedCache',
    'ComparisonResult',
    'EvaluationResult',
    'ExportedFile',
    'GalleryResult',
    'MeasurementResult',
    'TrainingPlot',
    'TrainingResult',
    'add_head',
    'attack_model',
    'clear_cache',
    'compare_methods',
    'evaluate_model',
    'explain_images',
    'export_model',
    'extract_features',
    'measure_explanations',
    'plot_training',
    'predict_files',
    'run_demo',
    'train_model',
]
