"""Logistic regression on frozen features, with its penalty chosen on validation features.

Shapes: D features, N classes. Targets are as in `metrics`.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

PENALTIES = np.logspace(5, -6, 45)  # BYOL's range; each is L in `mean CE + L |W|^2 / 2`
_PATIENCE = 8
_FEWEST_FOR_THREADS = 1e9  # products in one pass over the features
_NEVER = -30.0  # the logit of a class with no example


class Head(NamedTuple):
    kernel: np.ndarray  # [D, N]
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


def fit(
    features: np.ndarray, targets: np.ndarray, classes: int, penalty: float, balanced: bool = False
) -> Head:
    """If `balanced`, all classes weigh the same."""
    return next(_path(features, targets, classes, [penalty], balanced))


def choose_penalty(
    features: np.ndarray,
    targets: np.ndarray,
    classes: int,
    merit: Callable[[Head], tuple],
    balanced: bool = False,
) -> float:
    """Goes from strong penalties to weak ones, until two decades bring no part of `merit` up."""
    merits: list[tuple] = []
    # Far above the features' variance, the weights are too small to matter.
    strong = np.sum(0.01 * features.var(axis=0).sum() < PENALTIES)
    for head in _path(features, targets, classes, list(PENALTIES), balanced):
        merits.append(merit(head))
        since_a_gain = len(merits) - 1 - np.argmax(merits, axis=0).max()
        if since_a_gain >= _PATIENCE and len(merits) > strong:
            break
    return float(PENALTIES[merits.index(max(merits))])


def _path(
    features: np.ndarray, targets: np.ndarray, classes: int, penalties: list[float], balanced: bool
) -> Iterator[Head]:
    """Yields a head for each penalty, each fitted from the one before."""
    mean = features.mean(axis=0)
    centred = features - mean  # the same solution, since the bias is free, and found sooner
    columns = list(targets.T) if targets.ndim == 2 else [targets]
    weigh = "balanced" if balanced else None
    solvers = [
        LogisticRegression(max_iter=300, warm_start=True, class_weight=weigh) for _ in columns
    ]
    # NumPy, SciPy and scikit-learn each keep threads, which spin on the cores that the next needs.
    pools = ThreadpoolController()
    threads = None if features.size * classes >= _FEWEST_FOR_THREADS else 1
    for penalty in penalties:
        kernel, bias = np.zeros((features.shape[1], classes)), np.full(classes, _NEVER)
        for number, (solver, column) in enumerate(zip(solvers, columns, strict=True)):
            seen = np.unique(column)
            if len(seen) == 1:
                bias[number if targets.ndim == 2 else seen] = -_NEVER if seen.any() else _NEVER
                continue
            with warnings.catch_warnings(), pools.limit(limits=threads):
                warnings.simplefilter("ignore", ConvergenceWarning)  # at the weakest penalties
                warnings.filterwarnings("ignore", "The number of unique classes")  # few labels
                solver.set_params(C=1 / (penalty * len(column))).fit(centred, column)
            weights, offsets = solver.coef_.T, solver.intercept_
            if targets.ndim == 2:
                kernel[:, [number]], bias[[number]] = weights, offsets
            else:
                halves = np.array([-0.5, 0.5]) if len(seen) == 2 else 1  # it fits one logit for two
                kernel[:, seen], bias[seen] = weights * halves, offsets * halves
        yield Head(kernel.astype(np.float32), (bias - mean @ kernel).astype(np.float32))
