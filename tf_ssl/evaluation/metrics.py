"""Scores of predictions, and how far they can be trusted.

Shapes: Q images, N classes. Targets are class indices [Q], or for several labels an image, [Q, N].
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from tf_ssl.core.errors import UsageError

_BOOTSTRAP_DRAWS = 500


def top1(scores_qn: np.ndarray, labels_q: np.ndarray) -> float:
    return float(np.mean(scores_qn.argmax(axis=1) == labels_q))


def top5(scores_qn: np.ndarray, labels_q: np.ndarray) -> float:
    """Ties go to the first class, as in `top1`; a class with no vote is no lucky guess."""
    own_q1 = np.take_along_axis(scores_qn, labels_q[:, None], axis=1)
    is_earlier_qn = np.arange(scores_qn.shape[1]) < labels_q[:, None]
    ahead_qn = (scores_qn > own_q1) | ((scores_qn == own_q1) & is_earlier_qn)
    return float(np.mean(ahead_qn.sum(axis=1) < 5))


def mean_per_class(scores_qn: np.ndarray, labels_q: np.ndarray) -> float:
    """Returns the mean recall of the classes that are present.

    >>> mean_per_class(np.array([[1, 0], [1, 0], [1, 0]]), np.array([0, 0, 1]))
    0.5
    """
    return float(np.average(hits(scores_qn, labels_q), weights=balancing_weights(labels_q)))


def balancing_weights(labels_q: np.ndarray) -> np.ndarray:
    """Returns a weight for each image, 1 on average, under which all classes count alike."""
    counts = np.bincount(labels_q)
    return len(labels_q) / (np.count_nonzero(counts) * counts[labels_q])


def recalls(
    hits_q: np.ndarray, labels_q: np.ndarray, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns each class's `name`, its number of `images`, and its `recall` if it has any."""
    counts, found = (np.bincount(labels_q, each, len(class_names)) for each in (None, hits_q))
    return [
        {"name": name, "images": int(count), "recall": float(right / count) if count else None}
        for name, count, right in zip(class_names, counts, found, strict=True)
    ]


def map11(scores_qn: np.ndarray, targets_qn: np.ndarray) -> float:
    """Returns Pascal VOC 2007's mean average precision, over the classes that are present."""

    scores_qn, targets_qn = (each[:, targets_qn.any(axis=0)] for each in (scores_qn, targets_qn))
    order_qn = np.argsort(-scores_qn, axis=0)
    found_qn = np.take_along_axis(targets_qn, order_qn, axis=0).cumsum(axis=0)
    ends_a_tie_qn = (
        np.diff(np.take_along_axis(scores_qn, order_qn, axis=0), axis=0, append=-np.inf) != 0
    )
    precision_qn = ends_a_tie_qn * found_qn / np.arange(1, len(found_qn) + 1)[:, None]
    best_from_qn = np.maximum.accumulate(precision_qn[::-1], axis=0)[::-1]
    firsts = np.array(
        [(10 * found_qn >= level * found_qn[-1]).argmax(axis=0) for level in range(11)]
    )
    return float(np.take_along_axis(best_from_qn, firsts, axis=0).mean())


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "top1": top1,
    "top5": top5,
    "mean_per_class": mean_per_class,
    "map": map11,
}


def applicable(targets: np.ndarray) -> list[str]:
    return ["map"] if targets.ndim == 2 else ["top1", "top5", "mean_per_class"]


def measure(scores_qn: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    return {name: METRICS[name](scores_qn, targets) for name in applicable(targets)}


def resampled(metric: str, scores_qn: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the metric on bootstrap samples. They are the same on every call, and so paired."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(targets), size=len(targets)) for _ in range(_BOOTSTRAP_DRAWS))
    return np.array([METRICS[metric](scores_qn[rows], targets[rows]) for rows in draws])


def score_interval(
    metric: str, scores_qn: np.ndarray, targets: np.ndarray, samples: np.ndarray | None = None
) -> list[float]:
    """Returns a 95% interval: Wilson's for a share of images, which holds at 100% too."""
    if metric not in ("top1", "top5"):
        return interval(resampled(metric, scores_qn, targets) if samples is None else samples)
    hits = round(METRICS[metric](scores_qn, targets) * len(targets))
    return [*map(float, stats.binomtest(hits, len(targets)).proportion_ci(method="wilson"))]


def hits(scores_qn: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Says for each image whether the best-scored class is a label of it."""
    guesses = scores_qn.argmax(axis=1)
    return targets[np.arange(len(guesses)), guesses] if targets.ndim == 2 else guesses == targets


def interval(samples: np.ndarray) -> list[float]:
    """Returns the middle 95% of bootstrap samples."""
    return np.percentile(samples, [2.5, 97.5]).tolist()


def lead_interval(lead: float, resampled_leads: np.ndarray, count: int) -> list[float]:
    """Returns a 95% interval of one score's lead over another, on the same `count` images.

    On a few images the bootstrap alone is too sure, so each side is granted one more image that it
    alone gets right (Bonett and Price 2012). It then takes six to nil to rule out luck.
    """
    margin = 1.96 * np.sqrt(count**2 * resampled_leads.var() + 2)
    return [float(count * lead + sign * margin) / (count + 2) for sign in (-1, 1)]


def chosen(metric: str | None, targets: np.ndarray) -> str:
    names = applicable(targets)
    if metric and metric not in names:
        kind = "several labels" if targets.ndim == 2 else "one label"
        raise UsageError(f"With {kind} an image, `metric` can be {', '.join(names)}.")
    return metric or names[0]


def summary(
    metric: str, scores_qn: np.ndarray, targets: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """Returns the `score` by `metric` with its interval, the other metrics, and the recalls."""
    scores: dict[str, Any] = measure(scores_qn, targets)
    if targets.ndim == 1:
        scores["classes"] = recalls(hits(scores_qn, targets), targets, class_names)
    headline = {"score": scores[metric], "metric": metric}
    headline["interval"] = score_interval(metric, scores_qn, targets)
    return headline | scores | {"images": len(targets)}
