"""Fits linear heads to frozen features, and estimates each one's accuracy on new images."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tf_ssl.analysis.propagation import FeatureSpace
from tf_ssl.data import leaks
from tf_ssl.data.dataset import NO_LABEL, Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.evaluation import logistic, metrics
from tf_ssl.evaluation.logistic import Head

BASELINE = "DINOv2's class token, logistic regression"
PROBE, WITH_POOL = "both networks, linear probe", "both networks, with the unlabelled images"
_FOLDS = 5

# Fits a head without the labelled images that a mask hides.
Fit = Callable[[np.ndarray], Head]


class Fold(NamedTuple):
    hidden: np.ndarray
    scored: np.ndarray  # those of them that are no copy of another, and whose class is left


def ways_to_fit(
    features: np.ndarray,
    parts: list[tuple[int, float]],
    labels: np.ndarray,
    classes: int,
    is_balanced: bool,
) -> dict[str, Fit]:
    """`features` are those of the labelled images, and then of the pool."""
    space, pooled = FeatureSpace(features, parts), len(features) - len(labels)

    def visible(hidden: np.ndarray) -> np.ndarray:
        return np.pad(np.where(hidden, NO_LABEL, labels), (0, pooled), constant_values=NO_LABEL)

    def baseline(hidden: np.ndarray) -> Head:
        """scikit-learn's defaults, on the first kind of features."""
        width, rows = parts[0][0], np.flatnonzero(~hidden)
        head = logistic.fit(features[rows, :width], labels[rows], classes, 1 / len(rows))
        return head._replace(kernel=np.pad(head.kernel, [(0, features.shape[1] - width), (0, 0)]))

    def with_pool(hidden: np.ndarray) -> Head:
        guesses = special.softmax(baseline(hidden)(features), axis=1)
        return space.propagate(visible(hidden), guesses, np.pad(hidden, (0, pooled)))

    ways: dict[str, Fit] = {BASELINE: baseline}
    ways[PROBE] = lambda hidden: space.linear_probe(visible(hidden), classes, is_balanced)
    if pooled >= len(labels):  # a smaller pool has little to add
        ways[WITH_POOL] = with_pool
    return ways


def folds_of(images: Dataset, groups: Groups, seed: int) -> list[Fold]:
    """Deals out each class's groups in turn. Too few subfolders are taken for no groups."""
    numbers = groups.with_singles(images)
    _, first, group_of = np.unique(numbers, return_index=True, return_inverse=True)
    turn = rank_in_class(images.labels[first], np.random.default_rng(seed)) + images.labels[first]
    folds = []
    for hidden in (turn[group_of] % _FOLDS == number for number in range(_FOLDS)):
        scored = hidden & np.isin(images.labels, images.labels[~hidden])
        if scored.any() and len(np.unique(images.labels[~hidden])) > 1:
            scored[scored] = ~leaks.has_copy_in(images[scored], images[~hidden])
            folds.append(Fold(hidden, scored))
    is_sparse = 2 * sum(fold.scored.sum() for fold in folds) < len(images)
    return folds_of(images, Groups("none"), seed) if groups.is_guess and is_sparse else folds


def out_of_fold(fit: Fit, folds: list[Fold], features: np.ndarray, total: int) -> np.ndarray:
    """Returns the logits of the scored images, fold by fold. The labelled are `total` in all."""
    return np.concatenate(
        [
            fit(np.pad(f.hidden, (0, total - len(f.hidden))))(features[np.flatnonzero(f.scored)])
            for f in folds
        ]
    )


def chosen(logits: dict[str, np.ndarray], labels: np.ndarray, metric: str) -> str:
    """Keeps the last way unless another is clearly better. Any closer choice would be luck."""
    scores = {name: metrics.METRICS[metric](each, labels) for name, each in logits.items()}
    usual, best = list(logits)[-1], max(scores, key=scores.__getitem__)
    leads = np.subtract(
        *(metrics.resampled(metric, logits[name], labels) for name in (best, usual))
    )
    low, _ = metrics.lead_interval(scores[best] - scores[usual], leads, len(labels))
    return best if low > 0 else usual


def comparison(
    logits: dict[str, np.ndarray], labels: np.ndarray, metric: str, trained_on: int
) -> list[dict[str, Any]]:
    return [
        {"name": name, "labels": trained_on, "score": metrics.METRICS[metric](each, labels)}
        | {"interval": metrics.score_interval(metric, each, labels)}
        for name, each in logits.items()
    ]
