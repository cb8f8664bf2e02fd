"""Fits linear heads to frozen features, and estimates each one's accuracy on new images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tf_ssl.analysis.propagation import FeatureSpace
from tf_ssl.data import leaks
from tf_ssl.data.dataset import NO_LABEL, Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.evaluation import calibration, logistic, metrics
from tf_ssl.evaluation.logistic import Head

BASELINE, PROBE = "the usual script's logistic regression", "linear probe on all features"
WITH_POOL, WITH_TURNS = "label propagation", "label propagation after a BYOL projector"
_FOLDS = 5

# Fits a head without the labelled images that a mask hides.
Fit = Callable[[np.ndarray], Head]
Kinds = Sequence[tuple[int, float]]


class Fold(NamedTuple):
    hidden: np.ndarray
    scored: np.ndarray  # those of them that are no copy of another, and whose class is left


class Suspects(NamedTuple):
    """Labelled images, from the label that looks most wrong to the one that looks least so."""

    images: Dataset
    likely: np.ndarray  # each one's class, by a head that has not seen its label
    likely_probability: np.ndarray
    own_probability: np.ndarray


def ways_to_fit(
    features: np.ndarray,
    kinds: Kinds,
    labels: np.ndarray,
    classes: int,
    is_balanced: bool,
    turn_changes: np.ndarray | None = None,
) -> dict[str, Fit]:
    """`features` are those of the labelled images, and then of the pool. Later ways use more."""
    space, pooled = FeatureSpace(features, kinds), len(features) - len(labels)

    def visible(hidden: np.ndarray) -> np.ndarray:
        return np.pad(np.where(hidden, NO_LABEL, labels), (0, pooled), constant_values=NO_LABEL)

    def baseline(hidden: np.ndarray) -> Head:
        """scikit-learn's defaults, on the first kind of features."""
        width, rows = kinds[0][0], np.flatnonzero(~hidden)
        if (key := hidden.tobytes()) not in baselines:
            head = logistic.fit(features[rows, :width], labels[rows], classes, 1 / len(rows))
            kernel = np.pad(head.kernel, [(0, features.shape[1] - width), (0, 0)])
            baselines[key] = head._replace(kernel=kernel)
        return baselines[key]

    def with_pool(own: FeatureSpace) -> Fit:
        def fit(hidden: np.ndarray) -> Head:
            guesses = special.softmax(baseline(hidden)(features), axis=1)
            return own.propagate(visible(hidden), guesses, np.pad(hidden, (0, pooled)))

        return fit

    baselines: dict[bytes, Head] = {}
    ways: dict[str, Fit] = {BASELINE: baseline}
    ways[PROBE] = lambda hidden: space.linear_probe(visible(hidden), classes, is_balanced)
    if pooled >= len(labels):  # a smaller pool has little to add
        ways[WITH_POOL] = with_pool(space)
        if turn_changes is not None:
            ways[WITH_TURNS] = with_pool(space.blind_to(turn_changes))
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


def scored_in(folds: list[Fold]) -> np.ndarray:
    """Returns the rows that `out_of_fold` has logits of."""
    return np.array([row for fold in folds for row in np.flatnonzero(fold.scored)], int)


def out_of_fold(fit: Fit, folds: list[Fold], features: np.ndarray, total: int) -> np.ndarray:
    """Returns the logits of the scored images, fold by fold. The labelled are `total` in all."""
    return np.concatenate(
        [
            fit(np.pad(f.hidden, (0, total - len(f.hidden))))(features[np.flatnonzero(f.scored)])
            for f in folds
        ]
    )


def probed(features: np.ndarray, kinds: Kinds, labels: np.ndarray, folds: list[Fold]) -> np.ndarray:
    """Returns a linear probe's out-of-fold logits, from the labelled images alone."""
    probe = ways_to_fit(features, kinds, labels, labels.max() + 1, is_balanced=True)[PROBE]
    return out_of_fold(probe, folds, features, len(labels))


def suspects(images: Dataset, features: np.ndarray, kinds: Kinds, folds: list[Fold]) -> Suspects:
    """Ranks by how far the given class falls behind the best of the others."""
    logits, images = probed(features, kinds, images.labels, folds), images[scored_in(folds)]
    logits = logits / calibration.fit(logits, images.labels).temperature
    is_own = images.labels[:, None] == np.arange(logits.shape[1])
    order = np.argsort(logits[is_own] - np.where(is_own, -np.inf, logits).max(axis=1))
    shares = special.softmax(logits, axis=1)[order]
    return Suspects(images[order], shares.argmax(axis=1), shares.max(axis=1), shares[is_own[order]])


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
        | {"interval": metrics.score_interval(metric, each, labels), "stage": stage}
        for stage, (name, each) in enumerate(logits.items())
    ]
