"""Scores an encoder, with labels or without."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import keras
import numpy as np

from tf_ssl.data.dataset import Dataset
from tf_ssl.evaluation import collapse, probes
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores, over_chance
from tf_ssl.networks.encoders import batch_norms

_CHUNK = 64


def with_labels(encoder: Batched, bank: Dataset, queries: Dataset) -> Scores:
    """Returns `knn`, `few_label`, `spread` and `rank`."""
    bank_nd, queries_qd = _finite(encoder(bank)), _finite(encoder(queries))
    knn = probes.knn(bank_nd, bank.labels, queries_qd).argmax(axis=1) == queries.labels
    few_label = probes.few_label(bank_nd, bank.labels, queries_qd, queries.labels)
    values = {"knn": float(knn.mean()), "few_label": float(few_label.mean())}
    values |= collapse_metrics(np.concatenate([bank_nd, queries_qd]))
    return Scores(values, hits := (knn + few_label) / 2, over_chance(hits, queries.labels))


def without_labels(encoder: Batched, images: Dataset, views: Sequence[np.ndarray]) -> Scores:
    """Returns `view_match` over two fixed sets of views, and `spread` and `rank` over `images`."""
    matches = probes.view_match(*(_finite(encoder(view)) for view in views))
    return Scores(
        {"view_match": float(matches.mean())} | collapse_metrics(encoder(images)), matches
    )


def views_of(images: Dataset, view: keras.Layer) -> Iterator[np.ndarray]:
    """Yields views of `images` as uint8, in well-mixed batches of equal size."""
    batches = -(-len(images) // _CHUNK)
    for i in range(batches):
        yield view(images[i::batches].centres()).numpy().round().astype(np.uint8)


def collapse_metrics(features_nd: np.ndarray) -> dict[str, float]:
    features_nd = _finite(features_nd)
    return {"spread": collapse.spread(features_nd), "rank": collapse.effective_rank(features_nd)}


def taken_for_the_original(evidence_bmm: np.ndarray) -> list[int]:
    """Returns the transforms that a model tells from transform 0 hardly better than by chance.

    `evidence_bmm[b, j, k]` is its log-probability of transform k when image b is shown under j.
    """

    def accuracy(j: int) -> float:
        lean_bm = evidence_bmm[:, :, j] - evidence_bmm[:, :, 0]
        return (np.mean(lean_bm[:, j] > 0) + np.mean(lean_bm[:, 0] <= 0)) / 2

    return [j for j in range(1, evidence_bmm.shape[1]) if accuracy(j) < 0.6]


@contextlib.contextmanager
def statistics_of(batches: Iterable[np.ndarray], encoder: keras.Model) -> Iterator[None]:
    """Gives `encoder` the batch-norm statistics of `batches` for a while.

    Training moves those statistics, and so the scores, even at a learning rate of 0. Scoring the
    start in this state too keeps that from passing for learning.
    """
    norms = batch_norms(encoder)
    momenta = [norm.momentum for norm in norms]
    saved = [(variable, variable.numpy()) for variable in encoder.non_trainable_variables]
    try:
        for seen, batch in enumerate(batches):
            for norm in norms:
                norm.momentum = seen / (seen + 1)  # a plain mean over the batches
            encoder(batch, training=True)
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for variable, value in saved:
            variable.assign(value)


def _finite(features: np.ndarray) -> np.ndarray:
    """A vector that overflowed says nothing about its image, so it counts as 0."""
    features = features.astype(np.float32)
    return np.where(np.abs(features).max(axis=1, keepdims=True) < 1e18, features, 0)
