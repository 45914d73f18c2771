"""`load`: a checkpoint as a plain torch module."""

import os
import threading
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmpretrain.models import LoRAModel
from mmpretrain.models.heads import LinearClsHead, MultiLabelClsHead
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ..checkpoints import Checkpoint, CheckpointSource
from ..checkpoints.config_sanitizer import (
    MM_LIBRARIES,
    STORAGE_KEYS,
    remove_keys,
    sanitize_model_config,
    sanitize_pipeline_config,
)
from ..checkpoints.saved_config import map_strings
from ..errors import CheckpointError
from ..models import ACADClsHead, PixelModel, SPSMidLevelHead
from ..models.calibration import read_calibration
from ..optimization.initialization import SkipParameterInitialization
from ..runtime.calibration import Calibration
from ..runtime.prediction import ImageSource
from .preprocessing import Preprocessing, get_test_dataset_config

LIBRARIES = ('fgreg_plugin', 'timm', 'torch', 'torchvision', *MM_LIBRARIES)
# Building and exporting a model change process-wide state, such as MMEngine's default scope.
BUILD_LOCK = threading.RLock()


class TrainedModel(PixelModel):
    """A loaded checkpoint: a module from images in [0, 1] to calibrated logits.

    The images have the shape (B, C, H, W), and are RGB or grey.

    Attributes:
        classifier: The MMPretrain classifier inside, ready for `ImageClassificationInferencer`.
        classes: The name of each label; its number, if the checkpoint has no names.
        calibration: What gives a prediction's `ood_score` and `status`, if the checkpoint has it.
        config: The training config, as data to read. Never build from it: it is not sanitized.
        preprocessing: From a file to 8-bit pixels, as `classifier.test_step` takes them.
    """

    classes: list[str]
    calibration: Calibration | None = None

    def __init__(self, classifier: Any, config: dict, preprocessing: Preprocessing) -> None:
        super().__init__(classifier, pipeline_gives_bgr=preprocessing.gives_bgr)
        self.config, self.preprocessing = config, preprocessing

    @property
    def input_shape(self) -> tuple[int, ...]:
        """(C, H, W) of a preprocessed image."""
        return self.preprocessing.shape

    @property
    def loader(self) -> dict[str, Any]:
        """The config of the pipeline's loading transform, which `decode_image` takes."""
        return self.preprocessing.pipeline[0]

    def preprocess(self, path: ImageSource) -> Tensor:
        """Return an image as this module's input (C, H, W), resized and cropped as in testing."""
        return self.convert_pipeline_output(self.preprocessing(path))


def is_library_type(component: Any) -> bool:
    """Return whether a class is from this package or its libraries, and not the program's own."""
    return component.__module__.partition('.')[0] in LIBRARIES


def _has_only_library_types(model_config: dict) -> bool:
    strings: set[tuple[str, str]] = set()
    map_strings(model_config, lambda key, value: strings.add((key, str(value))))
    # Not `MODELS.get`, which imports the prefix of a dotted name.
    registered = MODELS.parent.module_dict | MODELS.module_dict
    names = {value for key, value in strings if key == 'type'} & registered.keys()
    return all(is_library_type(registered[name]) for name in names)


def _needs_initial_weights(backbone: dict) -> bool:
    """Return whether a backbone's checkpoint lacks the weights that its own config loads."""
    name = backbone.get('type')
    component = MODELS.get(name) if isinstance(name, str) else name
    return isinstance(component, type) and issubclass(component, LoRAModel)


@torch.no_grad()
def _count_logits(model: TrainedModel) -> int | None:
    """Return the width of the model's output, or None unless that is single-label logits."""
    head: Any = getattr(model.classifier, 'head', None)
    if type(head) in (LinearClsHead, ACADClsHead, SPSMidLevelHead):  # which saves a forward pass
        return head.num_classes
    logits = model(torch.zeros(1, *model.input_shape))
    is_single_label = isinstance(logits, Tensor) and not isinstance(head, MultiLabelClsHead)
    return logits.shape[1] if is_single_label else None


def load(
    checkpoint: CheckpointSource, config: str | os.PathLike | Config | None = None
) -> TrainedModel:
    """Load a checkpoint as a plain torch module, in eval mode on the CPU.

    Nothing in the checkpoint is run, and no pretrained weights are downloaded.

    Args:
        checkpoint: A file saved by this plugin or by MMPretrain.
        config: A config to use in place of the checkpoint's own. It is trusted, and a file is run.

    Example:
        >>> model = load('work_dirs/birds/model.pth')
        >>> logits = model(model.preprocess('bird.jpg')[None])
    """
    saved = Checkpoint.open(checkpoint)
    if config is None:
        settings = saved.config
    else:
        trusted = deepcopy(config) if isinstance(config, Config) else Config.fromfile(config)
        saved.adapt_config(trusted)
        settings = ConfigDict(trusted.to_dict())
    model_config, dataset = saved.get_model_config(settings), get_test_dataset_config(settings)
    # The files are local ones, and an unreadable one must be an error.
    pipeline = remove_keys(dataset['pipeline'], ('ignore_empty', *STORAGE_KEYS))
    if config is None:
        model_config = sanitize_model_config(model_config)
        pipeline = sanitize_pipeline_config(pipeline)
    elif _needs_initial_weights(model_config.get('backbone') or {}):
        model_config['backbone'] = settings.model.backbone

    with BUILD_LOCK, DefaultScope.overwrite_default_scope('mmpretrain'), torch.random.fork_rng([]):
        # Another module may use its initial values, or leave a parameter out of its state dict.
        is_overwritten = config is None and _has_only_library_types(model_config)
        with SkipParameterInitialization() if is_overwritten else nullcontext():
            classifier = MODELS.build(ConfigDict(model_config))
        preprocessing = Preprocessing(pipeline, str(dataset['type']), classifier)
    if any(isinstance(module, nn.SyncBatchNorm) for module in classifier.modules()):
        classifier = revert_sync_batchnorm(classifier)
    saved.load_into(classifier)

    model = TrainedModel(classifier, settings, preprocessing).eval()
    model.calibration = read_calibration(saved.content)
    if not (class_count := _count_logits(model)):
        raise CheckpointError(f'{saved.name} does not give the logits of one class per image.')
    model.classes = [str(name) for name in saved.classes or range(class_count)]
    if len(model.classes) != class_count:
        raise CheckpointError(
            f'{saved.name} names {len(model.classes)} classes, but its model has {class_count}.'
        )
    # What MMPretrain's `get_model` leaves on a model for its inferencer.
    classifier._dataset_meta = {'classes': model.classes}
    classifier._config = Config(
        {'test_dataloader': {'dataset': {'pipeline': preprocessing.pipeline}}}
    )
    return model
