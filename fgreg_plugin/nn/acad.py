"""ACAD: Xie et al., "Network characteristics adaption and hierarchical feature exploration for
robust object recognition", Pattern Recognition, 2024."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .base import TrainingAwareModule, draw_keep_mask

CHARACTERISTICS = ('f', 'W', 'G')
KEEP_RATE_MOMENTUM = 0.1
MISSING_CONNECTION = (
    "ACAD needs each optimizer step's weight and gradient. In a config, add custom_hooks = "
    "[dict(type='ACADHook')]; in your own loop, call fgreg_plugin.connect_acad(model, optimizer)."
)


class ACADClassifier(TrainingAwareModule):
    """A linear classifier behind characteristic attention and attention-based dropout (Eqs. 1-9).

    Args:
        in_features: Width n of the pooled features.
        num_classes: Number of classes K.
        characteristics: The terms of Eq. 3: features 'f', the classifier's weight 'W' and its
            gradient 'G'. With none, there is no attention (v = 1).
        dropout: Whether to use the dropout module (Table 7's DM).
        hidden_features: Width of the attention's hidden layer; n / 16 by default.
        gamma: Slope of the drop rate in Eq. 5.
        beta: Offset of the drop rate in Eq. 5.
        gain: Not in the paper: a factor on the classifier's input. Attention and dropout scale
            features by 1/4 on average, so with 4 it converges as fast as a plain classifier.
    """

    prev_weight: Tensor
    prev_weight_grad: Tensor
    keep_rate: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        characteristics: Sequence[str] = CHARACTERISTICS,
        dropout: bool = True,
        hidden_features: int | None = None,
        gamma: float = 0.6,
        beta: float = 0.2,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        if not set(characteristics) <= set(CHARACTERISTICS):
            raise UsageError(f'characteristics must be in {CHARACTERISTICS}: {characteristics!r}.')
        if not (0 <= beta <= 1 and 0 <= gamma + beta <= 1):
            raise UsageError(f'beta and gamma + beta must be in [0, 1], got {gamma=}, {beta=}.')
        if hidden_features is not None and hidden_features < 1:
            raise UsageError(f'hidden_features must be positive, got {hidden_features}.')
        if not gain > 0:
            raise UsageError(f'gain must be positive, got {gain}.')
        self.dropout, self.gamma, self.beta, self.gain = dropout, gamma, beta, gain
        self.fc = nn.Linear(in_features, num_classes)

        # An ablated term gets no parameters, because DDP rejects unused ones.
        self.alpha = nn.ParameterDict(
            {name: torch.ones(()) for name in CHARACTERISTICS if name in characteristics}
        )
        if 'W' in self.alpha:
            self.compress_weight = nn.Linear(num_classes, 1)
        if 'G' in self.alpha:
            # No bias, so that omitting the term at inference equals a zero gradient.
            self.compress_gradient = nn.Linear(num_classes, 1, bias=False)
        if self.alpha:
            width = hidden_features or max(in_features // 16, 1)
            self.mlp = nn.Sequential(nn.Linear(in_features, width), nn.Linear(width, in_features))

        self.register_buffer('prev_weight', self.fc.weight.detach().clone())
        self.register_buffer('prev_weight_grad', torch.zeros_like(self.fc.weight))
        self.register_buffer('keep_rate', torch.tensor(1 - gamma / 2 - beta if dropout else 1.0))
        self.is_connected = False

    @torch.no_grad()
    def reset_history(self) -> None:
        """Set the state before a first step: the current weight and a zero gradient."""
        self.prev_weight.copy_(self.fc.weight)
        self.prev_weight_grad.zero_()
        self._initial_weight = None

    def compute_attention(self, features: Tensor) -> Tensor:
        """Compute the attention vector v of Eqs. 1-3. Inference uses the current W, and no G."""
        if not self.alpha:
            return torch.ones_like(features)
        fused = self.alpha['f'] * features if 'f' in self.alpha else torch.zeros_like(features)
        if 'W' in self.alpha:
            weight = self.prev_weight if self.training else self.fc.weight.detach()
            fused = fused + self.alpha['W'] * self.compress_weight(weight.T).T
        if 'G' in self.alpha and self.training:
            fused = fused + self.alpha['G'] * self.compress_gradient(self.prev_weight_grad.T).T
        return self.mlp(fused).sigmoid()

    def compute_drop_rate(self, attention: Tensor) -> Tensor:
        """Compute the probability p of Eq. 5, through which no gradient flows."""
        return self.gamma * attention.detach() + self.beta

    def pre_logits(self, features: Tensor) -> Tensor:
        """Compute f * v * m of Eqs. 4-7, not rescaled. Inference omits the mask m."""
        if self.training and not self.is_connected and ('W' in self.alpha or 'G' in self.alpha):
            self._raise_if_updated(self.fc.weight, MISSING_CONNECTION)
        # G is small enough to underflow in fp16, and the attention's cost is negligible.
        with torch.autocast(features.device.type, enabled=False):
            features = features.to(self.fc.weight.dtype)
            attention = self.compute_attention(features)
        if self.gain != 1:
            features = features * self.gain
        if not (self.training and self.dropout):
            return features * attention
        drop_rate = self.compute_drop_rate(attention)
        # A batch that overflowed under AMP is skipped; its NaN must not enter the running mean.
        batch_rate = 1 - drop_rate.mean()
        batch_rate = torch.where(batch_rate.isfinite(), batch_rate, self.keep_rate)
        self.keep_rate.lerp_(batch_rate, KEEP_RATE_MOMENTUM)
        return features * attention * draw_keep_mask(drop_rate)

    def forward(self, features: Tensor, *, pre_logits: bool = False) -> Tensor:
        """Compute the paper's logits (Eq. 8), or the input of `fc`, from features (B, n)."""
        attended = self.pre_logits(features)
        return attended if pre_logits else self.fc(attended)

    def calibrate(self, logits: Tensor) -> Tensor:
        """Bring logits to their training scale, which keeps the predicted class."""
        return logits if self.training else logits * self.keep_rate

    def compute_calibrated_logits(self, features: Tensor) -> Tensor:
        return self.calibrate(self(features))
