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
_IN_MEMORY = 5e8  # bytes, which is more than a run of auto embeds


class FeatureCache:
    """Runs `encode` on the images that it has not seen. `key` names the encoder and its weights.

    The file only grows, by whole records, until a new one takes its place at its limit. Images that
    a program gave in memory leave nothing in it, and nor does the rest of a very long job.
    """

    def __init__(
        self, encode: Callable[[Dataset], np.ndarray], width: int, key: str, settings: CacheSettings
    ) -> None:
        self._encode, self._limit = encode, _SHARE_OF_THE_CACHE * settings.cache_gb * 1e9
        self._record = np.dtype([("digest", "<u8"), ("features", "<f4", (width,))])
        self._added = 0
        self._known: dict[int, np.ndarray] = {}
        name = f"features-{digest(ascii((key, self._record, Path.home())).encode()):016x}"
        self._path = cache.folder(settings) / name if cache.is_usable(settings) else None
        if self._path and self._path.exists() and (count := self._whole_records(self._path)):
            self._learn(np.asarray(np.memmap(self._path, self._record, "r", shape=count)))

    def __call__(self, images: Dataset) -> np.ndarray:
        digests = images.digests.tolist()
        if new := images[np.array([each not in self._known for each in digests], bool)]:
            records = np.zeros(len(new), self._record)
            records["digest"], records["features"] = new.digests, self._encode(new)
            self._added += records.nbytes
            if not new.store.split.origin or self._added > max(self._limit / 2, _IN_MEMORY):
                fresh = dict(zip(new.digests.tolist(), records["features"], strict=True))
                return np.array([fresh.get(each, self._known.get(each)) for each in digests])
            self._learn(records)
            self._append(records)
        features = np.array([self._known[each] for each in digests], np.float32)
        return features.reshape(len(digests), *self._record["features"].shape)

    def _learn(self, records: np.ndarray) -> None:
        self._known |= zip(records["digest"].tolist(), records["features"], strict=True)

    def _append(self, records: np.ndarray) -> None:
        if not (path := self._path) or records.nbytes > self._limit:
            return
        with filelock.FileLock(f"{path}.lock", mode=0o600):
            if path.exists() and path.stat().st_size + records.nbytes > self._limit:
                path.unlink()  # a process that has mapped it can go on reading
            with cache.open_privately(path) as file:
                file.truncate(self._whole_records(path) * self._record.itemsize)
                file.write(records.tobytes())

    def _whole_records(self, path: Path) -> int:
        return path.stat().st_size // self._record.itemsize
