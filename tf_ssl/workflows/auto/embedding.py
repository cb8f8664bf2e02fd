"""Embeds the labelled images and the unlabelled pool, for as long as there is time."""

from collections.abc import Iterator

import keras
import numpy as np

from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import progress_bar
from tf_ssl.data import splits
from tf_ssl.data.dataset import NO_LABEL, Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Split, digest
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.data.store import PixelStore
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.evaluation.inference import Batched
from tf_ssl.runs.config import RunConfig

_CHUNK, _LARGEST_POOL = 32, 20_000


class Embedder:
    """Each call embeds at least one chunk of images. `is_cut_short` says if any ran out of time."""

    def __init__(self, encoder: keras.Model, config: RunConfig) -> None:
        self._config, self._width = config, encoder.output_shape[-1]
        weights = digest(b"".join(each.numpy().tobytes()[:4096] for each in encoder.weights))
        key = f"{weights} {config.shape} {config.precision}"
        self._cached = FeatureCache(Batched(encoder, config), self._width, key, config)
        self.is_cut_short, self.skipped = False, list[dict[str, str]]()

    def labeled(self, images: Dataset, budget: Budget) -> tuple[Dataset, np.ndarray]:
        """Takes the classes in turn, so that each has its share, and at least two images."""
        rank = rank_in_class(images.labels, np.random.default_rng(self._config.seed))
        return self._in_order(images[np.argsort(rank, kind="stable")], sum(rank < 2), budget)

    def scored(self, images: Dataset, budget: Budget) -> tuple[Dataset, np.ndarray]:
        order = np.random.default_rng(self._config.seed).permutation(len(images))
        return self._in_order(images[order], 0, budget)

    def pool(
        self, split: Split, labeled: list[Dataset], test: Dataset, groups: Groups, budget: Budget
    ) -> np.ndarray:
        """Decodes as it goes, and leaves out what is labelled or would leak into `test`."""
        known, spec = np.concatenate([each.digests for each in labeled]), labeled[0].store.spec
        order = np.random.default_rng(self._config.seed).permutation(split.size)[:_LARGEST_POOL]

        def decoded(rows: np.ndarray) -> Dataset:
            store = PixelStore(split.part(rows)._replace(origin=""), spec, self._config)
            for row, reason in store.failures.items():
                self.skipped.append({"path": split.root + store.split.names[row], "reason": reason})
            rows = np.setdiff1d(np.arange(len(rows)), list(store.failures))
            images = Dataset(store, rows, np.full(len(rows), NO_LABEL))
            images = images[~np.isin(images.digests, known)]
            return splits.apart_from(images, test, groups) if test and images else images

        chunks = (decoded(order[i : i + _CHUNK]) for i in range(0, len(order), _CHUNK))
        return self._within(budget, chunks, len(order), 0, "unlabelled")

    def _in_order(self, images: Dataset, fewest: int, budget: Budget) -> tuple[Dataset, np.ndarray]:
        chunks = (images[i : i + _CHUNK] for i in range(0, len(images), _CHUNK))
        features = self._within(budget, chunks, len(images), fewest, "labelled")
        return images[: len(features)], features

    def _within(
        self, budget: Budget, chunks: Iterator[Dataset], total: int, fewest: int, kind: str
    ) -> np.ndarray:
        features, done = [np.zeros((0, self._width), np.float32)], 0
        with progress_bar(in_logs=total > 0, total=total, desc=f"Embedding {kind} images") as bar:
            for chunk in chunks:
                features.append(self._cached(chunk))
                bar.update(min(_CHUNK, total - done))
                if fewest <= (done := done + _CHUNK) < total and budget.left <= 0:
                    self.is_cut_short = True
                    break
        return np.concatenate(features)
