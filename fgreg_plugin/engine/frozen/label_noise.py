"""Infers which labels are wrong, from held-out predictions and the labels of near duplicates."""

import math

import torch
from torch import Tensor

INITIAL_NOISE_RATE, NOISE_RATE_RANGE = 0.03, (0.005, 0.2)
EM_STEPS = 5


def infer_true_classes(logits: Tensor, labels: Tensor, scenes: Tensor) -> Tensor:
    """Return each image's posterior (N, K) over its true class.

    The images of a scene have one true class, whose prior is the mean of their calibrated,
    held-out `logits`. Each label is replaced by another at random, at a rate that EM estimates.
    """
    class_count, sizes = logits.shape[1], scenes.bincount()
    priors = logits.new_zeros(len(sizes), class_count).index_add(0, scenes, logits)
    priors /= sizes.clamp_min(1)[:, None]
    votes = torch.zeros_like(priors).index_put((scenes, labels), priors.new_ones(()), True)
    noise_rate = INITIAL_NOISE_RATE
    for _ in range(EM_STEPS):
        vote_weight = math.log((1 - noise_rate) * (class_count - 1) / noise_rate)
        posteriors = (priors + vote_weight * votes).softmax(1)
        noise_rate = float((1 - posteriors[scenes, labels].mean()).clamp(*NOISE_RATE_RANGE))
    return posteriors[scenes]
