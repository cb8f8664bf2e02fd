"""Classifiers on frozen features.

Shapes: N bank images, Q queries, D features.
"""

import numpy as np
from scipy import sparse, special
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

from tf_ssl.data.sampling import rank_in_class

_COSINES_PER_CHUNK = 2**24


def knn(
    bank_nd: np.ndarray,
    bank_targets: np.ndarray,
    queries_qd: np.ndarray,
    k: int = 20,
    temperature: float = 0.1,
) -> np.ndarray:
    """Returns each class's share of the votes of the `k` nearest, [Q, classes].

    A vote weighs `exp(cosine / temperature)`. Targets are as in `metrics`.

    >>> knn(np.eye(2), np.array([2, 0]), np.array([[0.0, 5.0]]), k=1)
    array([[1., 0., 0.]], dtype=float32)
    """
    rows_qk, cosines_qk = nearest(bank_nd, queries_qd, k)
    weights_qk = special.softmax(cosines_qk / temperature, axis=1).astype(np.float32)
    starts = np.arange(0, rows_qk.size + 1, rows_qk.shape[1])
    votes_qn = sparse.csr_array(
        (weights_qk.ravel(), rows_qk.ravel(), starts), (len(rows_qk), len(bank_nd))
    )
    if bank_targets.ndim == 2:
        return votes_qn @ bank_targets.astype(np.float32)
    ones = np.ones(len(bank_nd), np.float32)
    return (votes_qn @ sparse.csr_array((ones, (np.arange(len(ones)), bank_targets)))).toarray()


def few_label(
    bank_nd: np.ndarray,
    bank_labels: np.ndarray,
    queries_qd: np.ndarray,
    query_labels: np.ndarray,
    labels_per_class: int = 3,
    draws: int = 20,
) -> np.ndarray:
    """Returns the share of draws in which each query is classified rightly: [Q].

    A draw takes `labels_per_class` bank images of each class. A query gets the class whose mean
    unit vector is closest in angle. The draws are the same on every call.
    """
    bank_nd, rng = normalize(bank_nd), np.random.default_rng(0)
    classes, class_of_row = np.unique(bank_labels, return_inverse=True)
    hits = np.zeros(len(queries_qd))
    for _ in range(draws):
        drawn = rank_in_class(bank_labels, rng) < labels_per_class
        sums = np.zeros((len(classes), bank_nd.shape[1]), bank_nd.dtype)
        np.add.at(sums, class_of_row[drawn], bank_nd[drawn])
        hits += classes[(queries_qd @ normalize(sums).T).argmax(axis=1)] == query_labels
    return hits / draws


def view_match(first_qd: np.ndarray, second_qd: np.ndarray) -> np.ndarray:
    """Returns the share of other images that lie farther from a view than its own partner: [Q].

    Chance is one half.

    >>> view_match(np.eye(3), np.array([[1, 0, 0], [0, 1, 2], [0, 2, 1]]))
    array([1. , 0.5, 0.5])
    """
    cosines_qq = normalize(first_qd) @ normalize(second_qd).T
    return (cosines_qq < np.diag(cosines_qq)[:, None]).sum(axis=1) / (len(cosines_qq) - 1)


def nearest(bank_nd: np.ndarray, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `k` rows closest in angle to each query, closest first, and their cosines."""
    bank_nd, k = normalize(bank_nd), min(k, len(bank_nd))
    rows, cosines = np.empty((len(queries), k), int), np.empty((len(queries), k), bank_nd.dtype)
    for chunk in gen_batches(len(queries), max(_COSINES_PER_CHUNK // len(bank_nd), 1)):
        all_cosines = normalize(queries[chunk]) @ bank_nd.T
        best = np.argpartition(all_cosines, -k, axis=1)[:, -k:]
        order = np.lexsort((best, -np.take_along_axis(all_cosines, best, axis=1)))
        rows[chunk] = np.take_along_axis(best, order, axis=1)
        cosines[chunk] = np.take_along_axis(all_cosines, rows[chunk], axis=1)
    return rows, cosines
