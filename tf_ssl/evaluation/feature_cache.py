"""Keeps an encoder's features on disk, by the digest of each image's pixels."""

from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np

from tf_ssl.data import cache
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.listing import digest
from tf_ssl.data.spec import CacheSettings

_SHARE_OF_THE_CACHE = 0.1


class FeatureCache:
    """Runs `encode` on the images that it has not seen. `key` names the encoder and its weights.

    The file only grows, by whole records, until it starts again at its limit. Features are rounded
    to float16, whether they come from it or not.
    """

    def __init__(
        self, encode: Callable[[Dataset], np.ndarray], width: int, key: str, settings: CacheSettings
    ) -> None:
        self._encode, self._limit = encode, _SHARE_OF_THE_CACHE * settings.cache_gb * 1e9
        self._record = np.dtype([("digest", "<u8"), ("features", "<f2", width)])
        self._known: dict[int, np.ndarray] = {}
        name = f"features-{digest(ascii((key, width, Path.home())).encode()):016x}"
        self._path = cache.folder(settings) / name if cache.is_usable(settings) else None
        if self._path and self._path.exists():
            count = self._path.stat().st_size // self._record.itemsize
            self._learn(np.fromfile(self._path, self._record, count))

    def __call__(self, images: Dataset) -> np.ndarray:
        digests = images.digests.tolist()
        if new := images[np.array([each not in self._known for each in digests], bool)]:
            records = np.zeros(len(new), self._record)
            records["digest"], records["features"] = new.digests, self._encode(new).clip(-6e4, 6e4)
            self._learn(records)
            self._append(records)
        features = np.array([self._known[each] for each in digests], np.float32)
        return features.reshape(len(digests), *self._record["features"].shape)

    def _learn(self, records: np.ndarray) -> None:
        self._known |= zip(records["digest"].tolist(), records["features"], strict=True)

    def _append(self, records: np.ndarray) -> None:
        if not self._path or records.nbytes > self._limit:
            return
        with (
            filelock.FileLock(f"{self._path}.lock", mode=0o600),
            cache.open_privately(self._path) as file,
        ):
            size = self._path.stat().st_size // self._record.itemsize * self._record.itemsize
            file.truncate(size if size + records.nbytes <= self._limit else 0)
            file.write(records.tobytes())
