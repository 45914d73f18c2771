"""Per-image losses for an attack to maximize: functions of (logits, labels, targets)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
TYPICAL_LOGIT_STD = 3.0  # about the standard deviation of a well-calibrated model's logits


def compute_logit_scale(clean_logits: Tensor) -> Tensor:
    """Return the (N, 1) divisor that gives each image's logits the typical standard deviation."""
    # Scaled to at most 1 first, so that squares neither underflow nor overflow. MPS has no float64.
    magnitude = clean_logits.abs().amax(1, keepdim=True)
    std = (clean_logits / magnitude).std(1, correction=0, keepdim=True) * magnitude
    return torch.where(std > 0, std / TYPICAL_LOGIT_STD, 1.0)


def compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return z_k - z_y for each class k, and -inf for the label y."""
    margins = logits - logits.gather(1, labels[:, None])
    return margins.nan_to_num(-torch.inf).scatter(1, labels[:, None], -torch.inf)


def _select(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction='none')


def log_odds(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return log((1 - p_y) / p_y), which has cross-entropy's direction but cannot saturate."""
    return logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - _select(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return _select(logits, targets) - _select(logits, labels)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted DLR loss (Croce and Hein, 2020), or below four classes the margin."""
    margin = targeted_margin(logits, labels, targets)
    if logits.shape[1] < 4:
        return margin
    top = logits.topk(4).values
    return margin / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


# Reports and the resume fingerprint store these keys.
LOSSES = {'log_odds': log_odds, 'targeted_margin': targeted_margin, 'targeted_dlr': targeted_dlr}
