"""The results of a robustness evaluation. Accuracies are in percent."""

from dataclasses import dataclass, field
from typing import Any

from ..attacks.ball import Ball, parse_eps

MAX_EXAMPLES = 6


def serialize_fields(record: Any, keys: str) -> dict[str, Any]:
    """Return the fields named in `keys`. A renamed field then fails, and cannot change a format."""
    return {key: getattr(record, key) for key in keys.split()}


@dataclass
class ImageResult:
    """The outcome of every attack on one image.

    Attributes:
        index: Its index in the dataset.
        digest: A hash of its pixels and label, or '' without a cache. With `prediction` and
            `top_logit`, it tells a resumed evaluation whether a cached result is still valid.
        correct: For each accuracy's key, whether the image was still classified correctly.
        fooled_by: For each budget's label, the attack that succeeded: 'clean' if none was needed.
        radius: Delta_adv of ACAD's Eq. 10; None if not measured, or if the class never changed.
        symptoms: The masking symptoms that were tested on it, and whether each was present.
        example: For a few images, base64 PNGs ('clean', 'attacked', 'change') and the class
            predicted under attack ('prediction').
    """

    index: int
    path: str | None
    label: int
    digest: str
    prediction: int = -1
    top_logit: float = 0.0
    correct: dict[str, bool] = field(default_factory=dict)
    fooled_by: dict[str, str | None] = field(default_factory=dict)
    radius: float | None = None
    symptoms: dict[str, bool] = field(default_factory=dict)
    example: dict | None = None

    def is_correct(self, key: str) -> bool:
        return self.prediction == self.label if key == 'clean' else self.correct[key]


@dataclass(frozen=True)
class AccuracyResult:
    """One accuracy, with its 95% Wilson interval and the reliable one within the same budget."""

    key: str
    name: str
    protocol: str
    accuracy: float
    interval: tuple[float, float]
    ball: Ball | None = None
    reliable_accuracy: float | None = None
    note: str = ''
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class MaskingCheck:
    """A check's result. If `undermines_reliable`, a flag also applies to the reliable accuracy."""

    name: str
    flagged: bool
    detail: str
    undermines_reliable: bool
    tested: bool = True

    @property
    def status(self) -> str:
        return 'FLAGGED' if self.flagged else 'ok' if self.tested else 'not tested'


@dataclass(frozen=True)
class MinimalRadius:
    """rho_adv of ACAD's Eq. 10: the mean over the images whose class changed."""

    mean: float | None
    mean_in_pixels: float | None
    units: str
    never_changed: int


@dataclass(frozen=True)
class RobustnessReport:
    """The figures, masking checks and verdict of a robustness evaluation.

    `robust_accuracy` is the reliable accuracy within `ball`, whichever protocols ran.
    """

    clean_accuracy: float
    robust_accuracy: float
    ball: Ball
    num_images: int
    verdict: str
    figures: list[AccuracyResult] = field(repr=False)
    checks: list[MaskingCheck] = field(repr=False)
    rho_adv: MinimalRadius | None = field(repr=False)
    settings: dict = field(repr=False)
    images: list[ImageResult] = field(repr=False)

    @property
    def flagged(self) -> list[str]:
        """The names of the masking checks that are flagged."""
        return [check.name for check in self.checks if check.flagged]

    @property
    def trusted(self) -> bool | None:
        """Whether no check puts `robust_accuracy` in doubt, or None if none was run."""
        is_in_doubt = any(check.flagged and check.undermines_reliable for check in self.checks)
        return not is_in_doubt if self.checks else None

    def accuracy(self, name: str, eps: str | float | None = None) -> float:
        """Return the accuracy under an attack such as 'paper-pgd', at `eps` or its first radius."""
        ball = None if eps is None else Ball(parse_eps(eps, self.ball.norm), self.ball.norm)
        for result in self.figures:
            if name in (result.name, result.key) and ball in (None, result.ball):
                return result.accuracy
        measured = ', '.join(result.key for result in self.figures)
        raise KeyError(f'{name} was not measured at eps={eps}. Measured: {measured}')
