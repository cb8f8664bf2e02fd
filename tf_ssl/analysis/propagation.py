"""Semi-supervised learning on frozen features: label propagation, then self-training.

The result is a linear head. Shapes: N images, with labels or without; D features, K principal
directions, C classes.
"""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import linalg, sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from tf_ssl.data.dataset import NO_LABEL
from tf_ssl.evaluation import logistic
from tf_ssl.evaluation.logistic import Head
from tf_ssl.evaluation.probes import nearest

_MOST_DIRECTIONS, _NEIGHBOURS, _ROUNDS = 512, 10, 6
_RIDGE, _LABEL_WEIGHT, _PROBE_C, _INVARIANCE = 1.0, 5.0, 30.0, 4.0
_GUESS_WEIGHT, _SHARPNESS = 0.3, 5
# Of the features' variance. A turn moves cells and land by under 0.01, and photos by over 0.025.
_RECOGNISABLE = 0.015


class FeatureSpace:
    """The principal directions and the neighbours of some images, which need no labels.

    Args:
        features_nd: Of every image.
        parts: The width and the weight of each kind of features, which lie side by side.
    """

    def __init__(self, features_nd: np.ndarray, parts: Sequence[tuple[int, float]]) -> None:
        self._mean = features_nd.mean(axis=0)
        centred_nd = features_nd - self._mean
        widths, weights = zip(*parts, strict=True)
        totals = np.add.reduceat(centred_nd.var(axis=0), np.cumsum([0, *widths[:-1]]))
        scales_d = np.repeat(weights / np.sqrt(totals + 1e-12) / np.linalg.norm(weights), widths)
        scales_d = scales_d.astype(np.float32)
        count = min(_MOST_DIRECTIONS, *centred_nd.shape)
        _, _, directions_kd = randomized_svd(
            normalize(centred_nd * scales_d), count, n_iter=2, random_state=0
        )
        self._plain_dk = scales_d[:, None] * directions_kd.T
        self._plain_nk = centred_nd @ self._plain_dk
        self._whiten(np.eye(count, dtype=np.float32))

    def blind_to(self, changes_md: np.ndarray) -> Self:
        """Shrinks the directions in which the features of two views of an image differ.

        That is what BYOL asks of a linear projector, and here it has a closed form.
        """
        changes_mk = changes_md @ self._plain_dk
        variances_k, directions_kk = linalg.eigh(changes_mk.T @ changes_mk)
        shrinking_k = np.sqrt(1 + _INVARIANCE * variances_k.clip(0) / (variances_k.mean() + 1e-12))
        (space := copy.copy(self))._whiten(directions_kk / shrinking_k)
        return space

    def _whiten(self, basis_kk: np.ndarray) -> None:
        units_nk = normalize(self._plain_nk @ basis_kk)
        variances_k, directions_kk = linalg.eigh(units_nk.T @ units_nk)
        # Whitening in full would blow up the weak directions, which are mostly noise.
        variances_k = variances_k.clip(0) + variances_k[-50:].mean() + 1e-12
        white_kk = basis_kk @ directions_kk / np.sqrt(variances_k)
        points_nk = self._plain_nk @ white_kk
        length = np.linalg.norm(points_nk, axis=1).mean() + 1e-12
        self._white_dk, self._points_nk = self._plain_dk @ white_kk / length, normalize(points_nk)
        rows, cosines = nearest(self._points_nk, self._points_nk, _NEIGHBOURS + 1)
        starts = np.arange(0, rows.size + 1, rows.shape[1])
        links = sparse.csr_array(
            (cosines.clip(0).ravel() ** 3, rows.ravel(), starts), (len(rows),) * 2
        )
        links.setdiag(0)
        self._links_nn = links + links.T

    def linear_probe(self, labels_n: np.ndarray, classes: int, balanced: bool) -> Head:
        """Fits logistic regression to the labelled images alone."""
        known = labels_n != NO_LABEL
        penalty = 1 / (_PROBE_C * known.sum())
        head = logistic.fit(self._plain_nk[known], labels_n[known], classes, penalty, balanced)
        return self._on_features(self._plain_dk @ head.kernel, head.bias)

    def propagate(self, labels_n: np.ndarray, guesses_nc: np.ndarray, hidden_n: np.ndarray) -> Head:
        """Fits to labels and pseudo-labels. The `hidden_n` images take no part, like new ones.

        The first pseudo-labels are a mix of the propagated labels and of `guesses_nc`, another
        classifier's probabilities. The classes are not forced to be of equal size.
        """
        classes = guesses_nc.shape[1]
        shown = np.flatnonzero(~hidden_n)
        points_nk, labels_n, links = (
            self._points_nk[shown],
            labels_n[shown],
            self._links_nn[shown][:, shown],
        )
        by_degree = sparse.diags_array(1 / np.sqrt(links.sum(axis=1) + 1e-9))
        graph_nn, known = by_degree @ links @ by_degree, labels_n != NO_LABEL
        truth_nc = (labels_n[:, None] == np.arange(classes)).astype(np.float32)
        scores_nc = _smoothed(truth_nc, graph_nn, 0.9)
        scores_nc = normalize(scores_nc / (scores_nc.sum(axis=0) + 1e-12), "l1")
        scores_nc += _GUESS_WEIGHT * guesses_nc[shown]
        for _ in range(_ROUNDS):
            targets_nc = normalize(normalize(scores_nc, "l1") ** _SHARPNESS, "l1")
            targets_nc[known] = truth_nc[known]
            weights_n = np.where(known, _LABEL_WEIGHT, targets_nc.max(axis=1) ** 2)
            weighted_kn = points_nk.T * np.float32(weights_n)
            gram_kk = weighted_kn @ points_nk + _RIDGE * np.eye(len(weighted_kn))
            kernel_kc = linalg.solve(
                gram_kk, weighted_kn @ (targets_nc - 1 / classes), assume_a="pos"
            )
            scores_nc = _smoothed((points_nk @ kernel_kc + 1 / classes).clip(0), graph_nn, 0.3)
        return self._on_features(self._white_dk @ kernel_kc, np.zeros(classes))

    def _on_features(self, kernel_dc: np.ndarray, bias_c: np.ndarray) -> Head:
        return Head(
            kernel_dc.astype(np.float32), (bias_c - self._mean @ kernel_dc).astype(np.float32)
        )


def can_tell_apart(features_nd: np.ndarray, transformed_nd: np.ndarray) -> bool:
    """SLA's question: whether a transform can be recognised, by moving all images' features alike.

    If so, it changes what the images mean, and they must not be made to look alike. From a few
    images, the size of that common move is much steadier than a classifier's accuracy.
    """
    spreads_d = np.concatenate([features_nd, transformed_nd]).std(axis=0)
    moves_nd = (transformed_nd - features_nd) / (spreads_d + 1e-3 * spreads_d.mean() + 1e-12)
    by_chance_d = moves_nd.var(axis=0, ddof=1) / len(moves_nd)
    return bool(np.mean(moves_nd.mean(axis=0) ** 2 - by_chance_d) > _RECOGNISABLE)


def _smoothed(scores_nc: np.ndarray, graph_nn: sparse.csr_array, alpha: float) -> np.ndarray:
    """Label spreading (Zhou et al. 2004): solves `x = alpha G x + (1 - alpha) scores`."""
    spread_nc = scores_nc
    for _ in range(int(np.log(0.01) / np.log(alpha))):
        spread_nc = alpha * (graph_nn @ spread_nc) + (1 - alpha) * scores_nc
    return spread_nc
