"""The contribution of each region and filter to SPS's mid-level score (Eq. 4, Figs. 4-6)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class TopEvidence(NamedTuple):
    """The top k regions or filters of each image, in descending order of evidence."""

    indices: Tensor  # (B, k): regions in row-major order, or channels
    evidence: Tensor  # (B, k): the amount that each adds to the logit
    maps: Tensor  # (B, k, h, w): the response of each


@dataclass(frozen=True)
class Regions:
    """The decomposition of one class's mid-level logit for each image, without the bias."""

    features: Tensor  # F of Eq. 4, (B, d, h, w): the maps before global max pooling
    weights: Tensor  # w of Eq. 4, (B, d): the classifier's weights for each image's class

    @cached_property
    def _peaks(self) -> tuple[Tensor, Tensor]:
        """Each filter's evidence max(F^k) w^k, and the index of the region in which it peaks."""
        maxima, regions = self.features.flatten(2).max(2)
        return maxima * self.weights, regions

    @cached_property
    def evidence(self) -> Tensor:
        """The amount (B, h, w) that each region adds to the logit: the numerator of Eq. 4."""
        filter_evidence, regions = self._peaks
        zeros = torch.zeros_like(self.features[:, 0])
        return zeros.flatten(1).scatter_add(1, regions, filter_evidence).reshape(zeros.shape)

    @property
    def logits(self) -> Tensor:
        """The score o of Eq. 4, (B,)."""
        return self.evidence.sum((1, 2))

    @property
    def contributions(self) -> Tensor:
        """C(R_i) of Eq. 4, (B, h, w), which sums to 1. A negative o reverses every sign."""
        return self.evidence / self.logits[:, None, None]

    def count_required(self, fractions: Tensor, *, positive_only: bool = False) -> Tensor:
        """Count the fewest regions (B, S) that reach each fraction of o (Fig. 4); NaN if o <= 0.

        With `positive_only`, regions with negative evidence are excluded from o.
        """
        evidence = (self.evidence.relu() if positive_only else self.evidence).flatten(1)
        scores = evidence.sum(1, keepdim=True)
        totals = evidence.sort(descending=True).values.cumsum(1) / scores
        # Negative regions lower the total again, so the first crossing counts.
        is_below = totals.cummax(1).values[:, None] < fractions.to(totals)[:, None]
        counts = (is_below.sum(2) + 1).clamp_max(totals.shape[1])
        return torch.where(scores > 0, counts, torch.nan)

    def parts(self, count: int = 5) -> TopEvidence:
        """Return the top regions and their LCAMs: the mean w^k F^k of the filters peaking there."""
        region_evidence = self.evidence.flatten(1)
        evidence, regions = region_evidence.topk(min(count, region_evidence.shape[1]))
        filter_evidence, peaks = self._peaks
        # A filter that is zero everywhere has no peak.
        members = (peaks[:, None] == regions[..., None]) & (filter_evidence != 0)[:, None]
        weights = members * self.weights[:, None] / members.sum(2, keepdim=True).clamp_min(1)
        maps = torch.einsum('bkd,bdhw->bkhw', weights, self.features)
        return TopEvidence(regions, evidence, maps)

    def filters(self, count: int = 5) -> TopEvidence:
        """Return the filters that add most to the logit, and their maps F^k (Fig. 5)."""
        evidence, channels = self._peaks[0].topk(min(count, self.weights.shape[1]))
        maps = self.features.take_along_dim(channels[..., None, None], 1)
        return TopEvidence(channels, evidence, maps)
