"""Classifiers on frozen features. Each returns a score per query, so that runs can be paired.

Shapes: N bank images, Q queries, D features.
"""

import numpy as np
from sklearn.preprocessing import normalize

from tf_ssl.data.splits import rank_in_class

_QUERIES_PER_CHUNK = 512


def knn(
    bank_nd: np.ndarray,
    bank_labels: np.ndarray,
    queries_qd: np.ndarray,
    k: int = 20,
    temperature: float = 0.1,
) -> np.ndarray:
    """Returns each query's class: its `k` nearest vote with weight `exp(cosine / temperature)`.

    >>> knn(np.eye(2), np.array([7, 3]), np.array([[0.1, 5.0]]))
    array([3])
    """
    bank_nd, k = normalize(bank_nd), min(k, len(bank_nd))
    predictions = []
    for start in range(0, len(queries_qd), _QUERIES_PER_CHUNK):
        cosines_qn = normalize(queries_qd[start : start + _QUERIES_PER_CHUNK]) @ bank_nd.T
        nearest_qk = np.argpartition(cosines_qn, -k, axis=1)[:, -k:]
        weights_qk = np.exp((np.take_along_axis(cosines_qn, nearest_qk, axis=1) - 1) / temperature)
        votes = np.zeros((len(nearest_qk), bank_labels.max() + 1))
        np.add.at(votes, (np.arange(len(votes))[:, None], bank_labels[nearest_qk]), weights_qk)
        predictions.append(votes.argmax(axis=1))
    return np.concatenate(predictions)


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
