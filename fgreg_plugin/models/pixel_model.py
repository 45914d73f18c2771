"""The module from pixels to logits that prediction, attacks, explanations and export share."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .heads import ACADClsHead, PredictionHead, compute_logits
from .layer_features import flatten_tensors, pool_features


class PixelModel(nn.Module):
    """Maps images in [0, 1] to logits, with an MMPretrain classifier and its data preprocessor.

    Args:
        classifier: An `ImageClassifier`.
        raw: Whether to return ACAD's uncalibrated logits, as the paper defines them.
        pipeline_gives_bgr: True if the classifier's data come from a file loader, and False for
            RGB arrays. By default the preprocessor's `to_rgb`. This module itself takes RGB.
    """

    def __init__(
        self, classifier: Any, *, raw: bool = False, pipeline_gives_bgr: bool | None = None
    ) -> None:
        super().__init__()
        self.classifier = classifier
        self.raw = raw
        self._has_prediction_head = isinstance(getattr(classifier, 'head', None), PredictionHead)
        self.training = classifier.training
        self._to_rgb = getattr(classifier.data_preprocessor, 'to_rgb', False)
        self._is_bgr = self._to_rgb if pipeline_gives_bgr is None else pipeline_gives_bgr

    def with_raw_logits(self) -> 'PixelModel':
        """Return a module on the same classifier, not a copy, with ACAD's uncalibrated logits."""
        return PixelModel(self.classifier, raw=True, pipeline_gives_bgr=self._is_bgr)

    @property
    def backbone_takes_bgr(self) -> bool:
        return self._is_bgr != self._to_rgb

    @property
    def normalization(self) -> tuple[list[float], list[float]] | None:
        """The preprocessor's mean and standard deviation of each channel, on the [0, 1] scale."""
        preprocessor = self.classifier.data_preprocessor
        if not hasattr(preprocessor, 'std'):
            return None
        mean, std = (getattr(preprocessor, name).flatten() / 255 for name in ('mean', 'std'))
        order = -1 if self.backbone_takes_bgr else 1
        return mean.tolist()[::order], std.tolist()[::order]

    @property
    def is_calibrated(self) -> bool:
        """Whether the logits differ from the raw ones."""
        return not self.raw and isinstance(getattr(self.classifier, 'head', None), ACADClsHead)

    def _apply(self, *args: Any, **kwargs: Any) -> 'PixelModel':
        # The preprocessor caches its device, which only its own `to` updates.
        super()._apply(*args, **kwargs)
        self.classifier.data_preprocessor.to(next(self.classifier.parameters()).device)
        return self

    def _swap_channels(self, images: Tensor) -> Tensor:
        return images.flip(-3) if self._is_bgr and images.shape[-3] == 3 else images

    def convert_pipeline_output(self, inputs: Tensor) -> Tensor:
        """Convert images, as a data pipeline yields them, into this module's input."""
        if inputs.dtype != torch.uint8:
            raise UsageError(
                f'Robustness is measured on 8-bit pixels, but the pipeline gave {inputs.dtype}. '
                'Remove Normalize or to_float32 from it, and set mean and std in data_preprocessor.'
            )
        return self._swap_channels(inputs) / 255

    def normalize(self, images: Tensor) -> Tensor:
        """Convert this module's input into the backbone's."""
        data = {'inputs': self._swap_channels(images) * 255}
        return self.classifier.data_preprocessor(data, False)['inputs']

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.normalize(images)
        if self.raw or not self._has_prediction_head:
            return self.classifier(inputs, mode='tensor')
        return compute_logits(self.classifier.head, self.classifier.extract_feat(inputs))

    def pool_last_stage(self, features: Any) -> Tensor:
        """Return the embeddings (B, n) in the classifier's `extract_feat` output."""
        last_stage = flatten_tensors(features)[-1]
        if last_stage.ndim == 4 and getattr(self.classifier.head, 'layout', None) == 'NHWC':
            last_stage = last_stage.permute(0, 3, 1, 2)
        return pool_features(last_stage)

    def compute_logits_and_embeddings(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the results of `forward` and of `extract_features` from one backbone pass."""
        head, features = self.classifier.head, self.classifier.extract_feat(self.normalize(images))
        logits = head(features) if self.raw else compute_logits(head, features)
        return logits, self.pool_last_stage(features)


@torch.no_grad()
def extract_features(model: PixelModel, images: Tensor, batch_size: int = 32) -> Tensor:
    """Compute embeddings (N, n) on the CPU: the pooled last features, before the head.

    Args:
        model: A model from `fgreg_plugin.load`.
        images: Floats (N, C, H, W) in [0, 1], as `model.preprocess` gives them.
        batch_size: The number of images in one pass.
    """
    if images.ndim != 4 or not images.is_floating_point() or not len(images):
        actual = f'{images.dtype} of shape {tuple(images.shape)}'
        raise UsageError(f'`images` must be floats (N, C, H, W) in [0, 1], got {actual}.')
    if batch_size < 1:
        raise UsageError(f'`batch_size` must be positive, got {batch_size}.')
    classifier, embeddings = model.classifier, []
    was_training = classifier.training
    classifier.eval()
    try:
        for batch in images.split(batch_size):
            features = classifier.extract_feat(model.normalize(batch))
            embeddings.append(model.pool_last_stage(features).cpu())
    finally:
        classifier.train(was_training)
    return torch.cat(embeddings)
