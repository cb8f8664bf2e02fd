"""Marks images that are far from all that a model has seen. Shapes: D features, K prototypes."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from tf_ssl.data.dataset import Dataset
from tf_ssl.losses import unit

_ENOUGH, _MOST = 400, 2000  # images to embed for it, and to take of those that are embedded
_ONE_IN, _PROTOTYPES, _FOLDS = 50, 32, 3


class Familiar(NamedTuple):
    """An image is familiar if its cosine with some prototype is at least `threshold`."""

    scales_d: np.ndarray  # so that a few large features do not decide alone
    prototypes_dk: np.ndarray
    threshold: float = -1.0

    @classmethod
    def fit(cls, features_nd: np.ndarray) -> Self | None:
        """One image in 50 of the same kind will be marked. Fewer images cannot show which."""
        rows = np.random.default_rng(0).permutation(len(features_nd))[:_MOST]
        if len(rows) + 1 < _ONE_IN or not np.isfinite(features_nd := features_nd[rows]).all():
            return None
        folds = np.arange(len(rows)) % _FOLDS
        cosines = np.concatenate(
            [
                cls._clustered(features_nd[folds != fold]).cosines(features_nd[folds == fold])
                for fold in range(_FOLDS)
            ]
        )
        # The allowance is for rounding, where many images are the same.
        threshold = float(np.sort(cosines)[(len(rows) + 1) // _ONE_IN - 1]) - 1e-5
        return cls._clustered(features_nd)._replace(threshold=threshold)

    @classmethod
    def of(
        cls, embed: Callable[[Dataset], np.ndarray], new: Dataset, trained: Dataset
    ) -> Self | None:
        """Prefers images that the encoder was not `trained` on, since it draws those together."""
        new = new.sample(_ENOUGH, seed=0)
        parts = filter(None, [new, trained.sample(_ENOUGH - len(new), seed=0)])
        return cls.fit(np.concatenate([*map(embed, parts)]))

    def cosines(self, features_bd: Any) -> Any:
        """Takes arrays, or the tensors of a model that is being built."""
        return ops.max(ops.matmul(unit(features_bd * self.scales_d), self.prototypes_dk), axis=1)

    def is_unfamiliar(self, features_bd: Any) -> Any:
        return self.cosines(features_bd) < float(self.threshold)

    @classmethod
    def _clustered(cls, features_nd: np.ndarray) -> Self:
        variances_d = normalize(features_nd).var(axis=0)
        scales_d = np.float32(1 / np.sqrt(variances_d / (variances_d.mean() + 1e-12) + 0.05))
        clusters = KMeans(min(_PROTOTYPES, len(features_nd) // 3), max_iter=10, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # copies leave fewer clusters
            clusters.fit(normalize(features_nd * scales_d))
        return cls(np.asarray(scales_d), normalize(clusters.cluster_centers_).T.astype(np.float32))
