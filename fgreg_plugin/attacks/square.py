"""The Square attack (Andriushchenko et al., ECCV 2020, Algorithms 1 and 2), without gradients.

All images of a batch share each query's square, as in the reference implementation. So a query
draws nothing on the device, and an image's result does not depend on the rest of its batch.
"""

import math
import random
from bisect import bisect_left

import torch
from torch import Tensor

from .losses import compute_margins
from .search import AttackState, select_images

INITIAL_AREA_FRACTION = 0.3
# The area halves after each of these queries, on a scale of 10,000.
HALVING_SCHEDULE = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
SCHEDULE_LENGTH = 4000  # the part of that scale onto which a run is stretched
CHECK_INTERVAL = 50  # queries between the checks for successes, which wait for the device


def _draw_window(generator: random.Random, progress: float, height: int, width: int) -> tuple:
    halvings = bisect_left(HALVING_SCHEDULE, progress * SCHEDULE_LENGTH)
    side = round(math.sqrt(INITIAL_AREA_FRACTION / 2**halvings * height * width))
    side = min(max(side, 1), height, width)
    top, left = (generator.randint(0, length - side) for length in (height, width))
    return ..., slice(top, top + side), slice(left, left + side)


@torch.no_grad()
def run_square(
    state: AttackState, indices: Tensor, query_count: int, seed: int, name: str
) -> tuple[Tensor, Tensor]:
    """Attack one batch of images, and return the best points with their closest wrong classes.

    Under L2, a square receives a fixed part of the budget, and the result is projected back. That
    is simpler than the paper's Algorithm 3.
    """
    ball, clean, labels = state.ball, state.batch.images[indices], state.batch.labels[indices]
    channels, height, width = clean.shape[1:]
    generator = random.Random(seed)
    sign_values = generator.choices((-1.0, 1.0), k=(width + query_count) * channels)
    stripes, signs = (
        clean.new_tensor(sign_values).view(-1, channels, 1, 1).split([width, query_count])
    )
    points = ball.project(clean + stripes.permute(3, 1, 2, 0), clean)
    margins = compute_margins(state.surrogate.compute_logits(points), labels)
    best_margin, targets = margins.max(1)
    for query, sign in enumerate(signs, 1):
        window = _draw_window(generator, query / query_count, height, width)
        candidates, region = points.clone(), clean[window]
        if ball.norm == 'Linf':
            values = ball.project(region + sign, region)
            # A square that is already at this corner of the ball tries the opposite one.
            is_unchanged = (values == points[window]).flatten(1).all(1).view(-1, 1, 1, 1)
            candidates[window] = ball.project(region + sign * (1 - 2 * is_unchanged), region)
        else:
            candidates[window] += sign * (ball.min_eps / 2 / math.sqrt(region[0].numel()))
            candidates = ball.project(candidates, clean)
        margin, classes = compute_margins(state.surrogate.compute_logits(candidates), labels).max(1)
        is_better = margin > best_margin
        points = select_images(is_better, candidates, points)
        best_margin = torch.where(is_better, margin, best_margin)
        targets = torch.where(is_better, classes, targets)
        if query % CHECK_INTERVAL == 0 and (best_margin > 0).all():
            break
    rows = (best_margin >= 0).nonzero()[:, 0]
    state.update_adversarials(indices[rows], points[rows], name)
    return points, targets
