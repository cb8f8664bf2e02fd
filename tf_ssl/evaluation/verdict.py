"""Says plainly what a run achieved."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tf_ssl.evaluation.metrics import balancing_weights

LEARNED, NO_GAIN, WORSE, COLLAPSED = "learned", "no gain", "worse than its start", "collapsed"

_SMALLEST_GAIN = 0.02
# Untrained encoders lie well above both limits, as a test checks.
_COLLAPSED_SPREAD = 1e-3
_COLLAPSED_RANK = 1.05


@dataclasses.dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    per_image: np.ndarray  # the score that verdicts rest on, for each image scored
    over_chance: np.ndarray | None = None  # if it is a share of right labels

    @property
    def collapsed(self) -> bool:
        spread, rank = (self.values.get(name, np.inf) for name in ("spread", "rank"))
        return spread < _COLLAPSED_SPREAD or rank < _COLLAPSED_RANK


def verdict(
    after: Scores, starts: Sequence[Scores], guesses: Sequence[Scores] = (), stride: int = 1
) -> str:
    """Compares `after` with every way of scoring the start; a change must hold against all.

    To have learned, it must also beat chance, and the `guesses` that ignore the images. The
    starts were scored on every `stride`-th image.
    """
    if after.collapsed:
        return COLLAPSED
    changes = {_direction(after.per_image[::stride] - start.per_image) for start in starts}
    leads = [after.per_image - guess.per_image for guess in guesses]
    leads += [] if after.over_chance is None else [after.over_chance]
    is_learned = changes.union(map(_direction, leads)) == {1}
    return LEARNED if is_learned else WORSE if changes == {-1} else NO_GAIN


def over_chance(hits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each image's part in the lead of balanced accuracy over chance.

    Whatever classes a guess favours, it has 1 / K there, for the K classes that are scored.
    """
    return balancing_weights(labels) * (hits - 1 / len(np.unique(labels)))


def _direction(differences: np.ndarray) -> int:
    """Returns 1 or -1 for a mean beyond two points and two standard errors, and otherwise 0."""
    if len(differences) < 2:
        return 0
    noise = 2 * differences.std(ddof=1) / np.sqrt(len(differences))
    mean = differences.mean()
    return int(np.sign(mean)) if abs(mean) > max(noise, _SMALLEST_GAIN) else 0
