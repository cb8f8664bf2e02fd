"""Makes probabilities mean what they say, by one temperature (Guo et al. 2017).

Shapes: Q validation images, N classes. Targets are as in `metrics`.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

WANTED_ACCURACY = 0.9  # of the predictions that are not called unsure


class Calibration(NamedTuple):
    temperature: float = 1.0  # divides the logits
    unsure_below: float = 0.5  # of the probability


def fit(logits_qn: np.ndarray, targets: np.ndarray, wanted: float = WANTED_ACCURACY) -> Calibration:
    """`wanted` is the share of these sure answers that must be right."""
    if not np.isfinite(logits_qn).all():
        return Calibration()
    # As if one more image had been seen and might be wrong: Q right answers prove no certainty.
    doubt = 1 / (len(targets) + 2)

    def loss(log_temperature: float) -> float:
        return log_loss(logits_qn / np.exp(log_temperature), targets, doubt)

    temperature = float(np.exp(optimize.minimize_scalar(loss, bounds=(-9, 9)).x))
    if targets.ndim == 2:
        return Calibration(temperature)
    probabilities_qn = special.softmax(logits_qn / temperature, axis=1)
    hits_q = probabilities_qn.argmax(axis=1) == targets
    return Calibration(temperature, _threshold(probabilities_qn.max(axis=1), hits_q, wanted))


def probabilities(logits_qn: np.ndarray, is_multi_label: bool) -> np.ndarray:
    return special.expit(logits_qn) if is_multi_label else special.softmax(logits_qn, axis=1)


def log_loss(
    logits_qn: np.ndarray,
    targets: np.ndarray,
    doubt: float = 0.0,
    weights_q: np.ndarray | None = None,
) -> float:
    """Returns the mean cross-entropy; `doubt` of each target is spread over all answers."""
    if targets.ndim == 2:
        soft_qn = targets * (1 - doubt) + doubt / 2
        return float(np.mean(np.logaddexp(0, logits_qn) - soft_qn * logits_qn))
    logs_qn = special.log_softmax(logits_qn, axis=1)
    own_q = logs_qn[np.arange(len(targets)), targets]
    return float(-np.average((1 - doubt) * own_q + doubt * logs_qn.mean(axis=1), weights=weights_q))


def _threshold(confidences_q: np.ndarray, hits_q: np.ndarray, wanted: float) -> float:
    """Returns the lowest probability, from one half up, above which enough answers are right."""
    candidates = np.linspace(0.5, WANTED_ACCURACY, 41)
    for threshold in candidates[:-1]:
        sure_q = confidences_q >= threshold
        if (hits_q[sure_q].sum() + 1) / (sure_q.sum() + 2) >= wanted:  # a few prove little
            return round(float(threshold), 2)
    return WANTED_ACCURACY  # from here on the probabilities themselves promise it
