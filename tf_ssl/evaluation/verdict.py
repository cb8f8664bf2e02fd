"""Says plainly what a run achieved."""

import dataclasses
from collections.abc import Sequence

import numpy as np

LEARNED, NO_GAIN, WORSE, COLLAPSED = "learned", "no gain", "worse than its start", "collapsed"

_SMALLEST_GAIN = 0.02
# Untrained encoders lie well above both limits, as a test checks.
_COLLAPSED_SPREAD = 1e-3
_COLLAPSED_RANK = 1.05


@dataclasses.dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    per_image: np.ndarray  # the score that verdicts rest on, for each image scored

    @property
    def collapsed(self) -> bool:
        spread, rank = (self.values.get(name, np.inf) for name in ("spread", "rank"))
        return spread < _COLLAPSED_SPREAD or rank < _COLLAPSED_RANK


def verdict(after: Scores, starts: Sequence[Scores]) -> str:
    """Compares `after` with every way of scoring the start; a change must hold against all."""
    if after.collapsed:
        return COLLAPSED
    changes = {_direction(after.per_image - start.per_image) for start in starts}
    return LEARNED if changes == {1} else WORSE if changes == {-1} else NO_GAIN


def _direction(differences: np.ndarray) -> int:
    """Returns 1 or -1 for a mean beyond two points and two standard errors, and otherwise 0."""
    if len(differences) < 2:
        return 0
    noise = 2 * differences.std(ddof=1) / np.sqrt(len(differences))
    mean = differences.mean()
    return int(np.sign(mean)) if abs(mean) > max(noise, _SMALLEST_GAIN) else 0
