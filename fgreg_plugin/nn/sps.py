"""SPS: Huang, Wang and Tao, "Stochastic Partial Swap: Enhanced Model Generalization and
Interpretability for Fine-grained Recognition", ICCV 2021."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UsageError
from .acad import ACADClassifier
from .base import MISSING_PROGRESS, TrainingAwareModule, draw_keep_mask, standardize_channels

NOISE_TYPES = ('swap', 'none', 'dropout', 'alpha_dropout')
PREDICTORS = ('fusion', 'mid', 'high')
PAPER_DROP_RATES = {'dropout': 0.5, 'alpha_dropout': 0.4}  # Table 2
# With SGD at 0.1 on Fashion-MNIST, the mid branch reaches 76% with `normalize_mid` and 44% without.
MID_INPUT_NORM = 5.0


def partial_swap(features: Tensor, ratio: tuple[float, float]) -> Tensor:
    """Replace a fraction rho ~ U(ratio) of each sample's features by another sample's (Eqs. 1-2).

    `features` is (..., B, n). Each row draws its own partner, rho and mask, and gradient reaches
    the partner. As printed, the equations keep that fraction; the paper's text swaps it.
    """
    batch_shape, device = features.shape[:-1], features.device
    batch_size = batch_shape[-1]
    if batch_size == 1:
        return features
    offset = torch.randint(1, batch_size, batch_shape, device=device)
    partner = (torch.arange(batch_size, device=device) + offset) % batch_size
    rho = torch.empty(*batch_shape, 1, device=device).uniform_(*ratio)
    partner_features = features.gather(-2, partner.unsqueeze(-1).expand_as(features))
    return torch.where(draw_keep_mask(rho.expand_as(features)), features, partner_features)


class MidBranch(nn.Module):
    """The mid-level branch of Fig. 3: 1x1 convolution, ReLU, global max pooling, classifier."""

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)
        self.fc = nn.Linear(channels, num_classes)

    def compute_features(self, feature_map: Tensor) -> Tensor:
        """Compute f^m of Eq. 1. ReLU commutes with the maximum, and is cheaper after it."""
        return self.conv(feature_map).amax((2, 3)).relu()


class SPSClassifier(TrainingAwareModule):
    """Mid-level branches trained with noise, beside a high-level branch (Eqs. 1-3).

    Args:
        in_channels: Channels of the penultimate and the last stage.
        num_classes: Number of classes.
        num_mid_branches: 1 for SPS, 2 for SPS*.
        noise: 'swap', or a control of Table 2: 'none' (M-baseline), 'dropout', 'alpha_dropout'.
        swap_ratio: Bounds of the swapped fraction rho, or one fixed fraction.
        drop_rate: Rate of the dropout controls; Table 2's by default.
        repeats: T of Eq. 3. By default 3 for the swap and 1 for the controls.
        release_at: Fraction of training after which the mid gradient reaches the backbone.
        predict_from: 'fusion' (all branches), 'mid' or 'high'.
        normalize_mid: Not in the paper: standardize each position of the mid map to a fixed
            norm, so that the branch also learns at rates far above the paper's 0.01.
        acad: Options of `ACADClassifier`, to use it as the high-level branch.
    """

    is_released: Tensor

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        *,
        num_mid_branches: int = 1,
        noise: str = 'swap',
        swap_ratio: float | Sequence[float] = (0.3, 0.5),
        drop_rate: float | None = None,
        repeats: int | None = None,
        release_at: float = 60 / 160,
        predict_from: str = 'fusion',
        normalize_mid: bool = False,
        acad: dict | None = None,
    ) -> None:
        super().__init__()
        bounds = tuple(swap_ratio) if isinstance(swap_ratio, Sequence) else (swap_ratio,) * 2
        self.noise, self.release_at, self.predict_from = noise, release_at, predict_from
        self.drop_rate = PAPER_DROP_RATES.get(noise, 0.0) if drop_rate is None else drop_rate
        self.repeats = (3 if noise == 'swap' else 1) if repeats is None else repeats
        is_range = len(bounds) == 2 and 0 <= bounds[0] <= bounds[1] <= 1
        for is_valid, message in (
            (noise in NOISE_TYPES, f'noise must be one of {NOISE_TYPES}, got {noise!r}'),
            (predict_from in PREDICTORS, f'predict_from must be in {PREDICTORS}: {predict_from!r}'),
            (is_range, f'swap_ratio must be a number or (low, high) in [0, 1], got {swap_ratio}'),
            (0 <= self.drop_rate < 1, f'drop_rate must be in [0, 1), got {drop_rate}'),
            (drop_rate is None or 'dropout' in noise, f'drop_rate has no effect with {noise=}'),
            (0 <= release_at <= 1, f'release_at must be a fraction in [0, 1], got {release_at}'),
            (self.repeats >= 1, f'repeats must be positive, got {repeats}'),
            (num_mid_branches >= 1, f'num_mid_branches must be positive, got {num_mid_branches}'),
        ):
            if not is_valid:
                raise UsageError(f'{message}.')
        self.swap_ratio, self.normalize_mid = (bounds[0], bounds[1]), normalize_mid

        mid_channels, high_channels = in_channels
        self._widths = [mid_channels] * num_mid_branches + [high_channels]
        self.mid: Any = nn.ModuleList(
            MidBranch(mid_channels, num_classes) for _ in range(num_mid_branches)
        )
        self.high = (
            nn.Linear(high_channels, num_classes)
            if acad is None
            else ACADClassifier(high_channels, num_classes, **acad)
        )
        # A buffer, since a Python flag would be frozen into a compiled step.
        self.register_buffer('is_released', torch.tensor(release_at == 0), persistent=False)

    def set_progress(self, fraction: float, epoch: int = 0) -> None:
        """Let the mid branches' gradient reach the backbone from `release_at` on."""
        super().set_progress(fraction, epoch)
        self.is_released.fill_(fraction >= self.release_at)

    def prepare_mid_map(self, mid_map: Tensor) -> Tensor:
        """Return the input of the mid branches' convolutions."""
        if not self.normalize_mid:
            return mid_map
        return standardize_channels(mid_map) * (MID_INPUT_NORM / self._widths[0] ** 0.5)

    def compute_features(self, mid_map: Tensor, high_features: Tensor) -> Tensor:
        """Concatenate the features of every branch: f^m of each, then f^g (Eq. 3)."""
        # Training only: detaching at inference would hide gradient from attacks and explanations.
        if self.training:
            if not self.has_progress and 0 < self.release_at < 1:
                self._raise_if_updated(self.mid[0].fc.weight, MISSING_PROGRESS.format('SPS'))
            mid_map = torch.where(self.is_released, mid_map, mid_map.detach())
        mid_map = self.prepare_mid_map(mid_map)
        mid_features = [branch.compute_features(mid_map) for branch in self.mid]
        return torch.cat([*mid_features, high_features], dim=1)

    def add_noise(self, features: Tensor) -> Tensor:
        """Apply the swap (Eqs. 1-2) or its control to features (..., B, n), in training."""
        if not self.training or self.noise == 'none':
            return features
        if self.noise == 'swap':
            return partial_swap(features, self.swap_ratio)
        dropout = F.dropout if self.noise == 'dropout' else F.alpha_dropout
        return dropout(features, self.drop_rate, training=True)

    def compute_loss_logits(self, features: Tensor) -> Tensor:
        """Compute the logits of Eq. 3's terms (branches * T + 1, B, K), the high-level last."""
        *mid_features, high_features = features.split(self._widths, dim=1)
        mid_logits = [
            branch.fc(self.add_noise(part.expand(self.repeats, -1, -1)))
            for branch, part in zip(self.mid, mid_features)
        ]
        return torch.cat([*mid_logits, self.high(high_features)[None]])

    def classify_branches(self, features: Tensor) -> dict[str, Tensor]:
        """Compute noise-free logits: 'high', 'mid', 'fusion', and with several 'mid1'...

        The paper sums the branches. Their mean predicts the same without inflating confidence.
        """
        *mid_features, high_features = features.split(self._widths, dim=1)
        high: Any = self.high
        high = high.compute_calibrated_logits if isinstance(high, ACADClassifier) else high
        mid_logits = [branch.fc(part) for branch, part in zip(self.mid, mid_features)]
        logits = {'high': high(high_features), 'mid': torch.stack(mid_logits).mean(0)}
        if len(mid_logits) > 1:
            logits |= {f'mid{number}': mid for number, mid in enumerate(mid_logits, 1)}
        return logits | {'fusion': torch.stack([logits['high'], *mid_logits]).mean(0)}

    def compute_branch_logits(self, mid_map: Tensor, high_features: Tensor) -> dict[str, Tensor]:
        return self.classify_branches(self.compute_features(mid_map, high_features))

    def forward(self, mid_map: Tensor, high_features: Tensor) -> Tensor:
        """Compute the logits of `predict_from` from a map (B, C, H, W) and features (B, n)."""
        return self.compute_branch_logits(mid_map, high_features)[self.predict_from]
