"""Questions about a collection that its embeddings answer. Shapes: N images, D features."""

import warnings

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from tf_ssl.evaluation.probes import nearest

_MOST_CLUSTERED = 20_000
_TYPICAL_NEIGHBOURS = 20
_TREES, _LEAF = 12, 1024


def near_duplicates(features_nd: np.ndarray, threshold: float) -> list[np.ndarray]:
    """Returns groups of rows, largest first, linked by cosines of `threshold` or more.

    The features are whitened first. Otherwise a few strong directions, such as the overall colour,
    make unlike images look the same. A large set is searched through random-projection trees, in
    about linear time. They find nearly every copy, and most pairs that are just at the threshold.
    """
    centred_nd = normalize(features_nd).astype(np.float64)
    centred_nd -= centred_nd.mean(axis=0)
    variances, directions = np.linalg.eigh(centred_nd.T @ centred_nd / len(centred_nd))
    # The floor keeps noise, which is all that tells a few copies apart, from being blown up.
    floor = max(0.05 * variances.mean(), 1e-9)
    white_nd = (centred_nd @ directions / np.sqrt(variances + floor)).astype(np.float32)
    white_nd = np.pad(white_nd, [(0, 0), (0, 1)], constant_values=1e-2)  # the mean has an angle too
    white_nd, rng = normalize(white_nd), np.random.default_rng(0)
    rows = np.arange(len(white_nd))
    trees = (
        [[rows]]
        if len(rows) <= _TREES * _LEAF // 2
        else (_leaves(white_nd, rows, rng) for _ in range(_TREES))
    )
    pairs = np.hstack([_links(white_nd, leaf, threshold) for tree in trees for leaf in tree])
    links = sparse.coo_array((np.ones(pairs.shape[1], bool), pairs), (len(rows),) * 2)
    group_of = sparse.csgraph.connected_components(links, directed=False)[1]
    groups = np.split(np.argsort(group_of, kind="stable"), np.bincount(group_of).cumsum()[:-1])
    return sorted((group for group in groups if len(group) > 1), key=len, reverse=True)


def _leaves(points_nd: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Halves `rows` along random directions, one for each level, until they fit in a leaf."""
    depth = int(np.ceil(np.log2(len(rows) / _LEAF)))
    places = rng.standard_normal((depth, points_nd.shape[1]), np.float32) @ points_nd.T
    parts = [rows]
    for place in places:
        parts = [
            half for part in parts for half in np.array_split(part[np.argsort(place[part])], 2)
        ]
    return parts


def _links(points_nd: np.ndarray, rows: np.ndarray, threshold: float) -> np.ndarray:
    """Returns pairs, [2, P], that connect the close ones among `rows`: at most one pair a row."""
    points = points_nd[rows]
    is_close = points @ points.T >= threshold - 1e-6
    linked = np.flatnonzero(np.count_nonzero(is_close, axis=1) > 1)
    among = sparse.csr_array(is_close[np.ix_(linked, linked)])
    component = sparse.csgraph.connected_components(among, directed=False)[1]
    first = np.unique(component, return_index=True)[1]
    return rows[np.array([linked, linked[first[component]]])]


def most_useful(features_nd: np.ndarray, count: int, labeled: np.ndarray, seed: int) -> np.ndarray:
    """Returns rows to label: the most typical of each large cluster that has no label yet.

    This is TypiClust (Hacohen et al. 2022). `labeled` holds the features of labelled images.
    """
    rng = np.random.default_rng(seed)
    pool = np.sort(rng.permutation(len(features_nd))[: max(_MOST_CLUSTERED, 5 * count)])
    points = normalize(np.concatenate([features_nd[pool], labeled]) - features_nd.mean(axis=0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # copies leave fewer clusters
        clusters = KMeans(min(count + len(labeled), len(points)), random_state=seed, max_iter=50)
        cluster_of = clusters.fit_predict(points)
    sizes = np.bincount(cluster_of[: len(pool)], minlength=cluster_of.max() + 1)
    sizes[cluster_of[len(pool) :]] = 0
    chosen = []
    for cluster in np.argsort(-sizes, kind="stable")[: min(count, np.count_nonzero(sizes))]:
        members = np.flatnonzero(cluster_of == cluster)
        cosines = nearest(points[members], points[members], _TYPICAL_NEIGHBOURS + 1)[1]
        chosen.append(pool[members[cosines.mean(axis=1).argmax()]])
    return np.array(chosen, int)


def most_doubtful(
    features_nd: np.ndarray, logits_nc: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Returns rows to label: varied ones among those whose best two classes are closest."""
    second, best = np.sort(logits_nc, axis=1)[:, -2:].T
    doubtful = np.argsort(best - second, kind="stable")[: 10 * count]
    return doubtful[most_useful(features_nd[doubtful], count, features_nd[:0], seed)]
