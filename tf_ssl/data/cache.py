"""Keeps decoded images on disk from one command to the next.

An entry is two files that only grow: the pixels, and an index of fixed-size records. A record is
written once its pixels are on the disk, so an interrupted write leaves only a tail to cut off. A
third file names the images, so that the pixels of one that is deleted can be deleted too.
"""

import contextlib
import io
import json
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import filelock
import numpy as np
import platformdirs

from tf_ssl.core import storage
from tf_ssl.data.layouts import files
from tf_ssl.data.listing import Split, digest
from tf_ssl.data.spec import CacheSettings

NOT_KEPT = -1
RECORD = np.dtype(
    [
        ("stamp", "<u8"),  # of the file's name, size and times
        ("start", "<i8"),  # in the pixels, or NOT_KEPT
        ("shape", "<u2", 3),  # 0 for an image that has not been read
        ("digest", "<u8"),  # equal for equal pixels
        ("thumbnail", "u1", 16),
        ("kind", "i1"),  # this and the next three are a `deep.Extent`; -1 for 8 bits
        ("low", "<f4"),
        ("median", "<f4"),
        ("high", "<f4"),
    ]
)
_COMMIT_SECONDS = 2
_MOST_IN_MEMORY = 1e9  # bytes

# The entries that this process reads from, which it must not evict.
_mapped: weakref.WeakValueDictionary[Path, np.ndarray] = weakref.WeakValueDictionary()


def byte_counts(records: np.ndarray) -> np.ndarray:
    return records["shape"].prod(axis=-1, dtype=np.int64)


class Entry:
    """The records of some files, and room for their pixels in memory."""

    path: Path | None = None

    def __init__(self, stamps: np.ndarray, room: float = 0) -> None:
        self.records = np.zeros(len(stamps), RECORD)
        self.records["stamp"], self.records["start"] = stamps, NOT_KEPT
        self.room, self._end, self._pixel_file = room, 0, cast(BinaryIO, io.BytesIO())

    def to_read(self) -> np.ndarray:
        """Returns the rows that are new, or that were not kept and now have room."""
        sizes = byte_counts(self.records) * (self.records["start"] == NOT_KEPT)
        fits = (sizes > 0) & (sizes.cumsum() <= self.room)
        return np.flatnonzero(fits | (self.records["shape"][:, 0] == 0))

    def keep(self, row: int, pixels: np.ndarray) -> None:
        """Stores `records[row]`, and `pixels` if there is room."""
        if pixels.nbytes <= self.room:
            self._pixel_file.write(pixels.tobytes())
            self.records["start"][row] = self._end
            self._end += pixels.nbytes
            self.room -= pixels.nbytes

    def pixels(self) -> np.ndarray:
        return np.frombuffer(cast(io.BytesIO, self._pixel_file).getvalue(), np.uint8)


class _EntryOnDisk(Entry):
    def __init__(self, stamps: np.ndarray, listing: bytes, path: Path, limit: float) -> None:
        super().__init__(stamps)
        self._path = self.path = path
        self._limit = limit
        known = _intact_records(path)
        latest = len(known) - 1 - np.unique(known["stamp"][::-1], return_index=True)[1]
        latest = latest[np.isin(known["stamp"][latest], stamps)]
        if _size(path) > limit:
            _remove(path)
            known, latest = known[:0], latest[:0]
        elif len(latest) < len(known):
            known, latest = _keep_only(known[latest], path), np.arange(len(latest))
        rows = np.flatnonzero(np.isin(stamps, known["stamp"][latest]))
        self.records[rows] = known[latest[np.searchsorted(known["stamp"][latest], stamps[rows])]]

        self._end = int(_ends(known).max(initial=0))
        self._pixel_file, self._index_file = map(open_privately, _files(path)[:2])
        self._pixel_file.truncate(self._end)
        self._index_file.truncate(known.nbytes)
        with open_privately(_files(path)[2]) as file:
            file.truncate(0)
            file.write(listing)
        self._pending: list[int] = []
        self._committed_at = time.monotonic()

        kept = {each for each in (path, *_mapped) if each.parent == path.parent}
        in_use = sum(map(_size, kept)) + RECORD.itemsize * len(stamps)
        half_of_free_space = (shutil.disk_usage(path).free - self._end) / 2
        self.room = int(min(limit - in_use, half_of_free_space))

    def keep(self, row: int, pixels: np.ndarray) -> None:
        super().keep(row, pixels)
        self._pending.append(row)
        if time.monotonic() - self._committed_at > _COMMIT_SECONDS:
            self._commit()

    def pixels(self) -> np.ndarray:
        self._commit()
        # The time of last use. The file system's own clock is too coarse to order quick uses.
        os.utime(self._path, ns=(time.time_ns(),) * 2)
        if not self._end:
            return np.empty(0, np.uint8)
        _mapped[self._path] = mapped = np.memmap(self._path, np.uint8, "r", shape=self._end)
        return np.asarray(mapped)

    def close(self) -> None:
        with self._pixel_file, self._index_file:
            pass

    def _commit(self) -> None:
        self._pixel_file.flush()
        os.fsync(self._pixel_file.fileno())
        self._index_file.write(self.records[self._pending].tobytes())
        self._index_file.flush()
        self._pending, self._committed_at = [], time.monotonic()
        _evict(self._path.parent, self._limit)


def folder(settings: CacheSettings) -> Path:
    return Path(settings.cache_dir or platformdirs.user_cache_dir("tf_ssl")).expanduser()


def is_usable(settings: CacheSettings) -> bool:
    with contextlib.suppress(OSError):
        if settings.cache_gb:
            folder(settings).mkdir(mode=0o700, parents=True, exist_ok=True)
            return os.access(folder(settings), os.W_OK)
    return False


@contextlib.contextmanager
def open_entry(split: Split, key: object, settings: CacheSettings) -> Iterator[Entry]:
    """Yields the entry for `split` as decoded under `key`.

    Another process that wants it waits, and then finds it filled.
    """
    limit, rows = settings.cache_gb * 1e9, range(split.size)
    if not split.origin:
        yield Entry(np.zeros(split.size), _MOST_IN_MEMORY)
        return
    stamps = np.fromiter((_stamp(split.names[row], split.stamp(row)) for row in rows), "<u8")
    listing = _listing(split, stamps)
    if limit <= 2 * RECORD.itemsize * len(stamps) + len(listing) or not is_usable(settings):
        yield Entry(stamps)
        return
    identity = ascii((split.origin, key, RECORD, Path.home()))  # users may share a folder
    path = folder(settings) / f"images-{digest(identity.encode()):016x}.pixels"
    with _lock(path), contextlib.closing(_EntryOnDisk(stamps, listing, path, limit)) as entry:
        yield entry


def forget_deleted(top: Path, settings: CacheSettings, just_read: Collection[Path | None]) -> None:
    """Removes the entries that hold an image below `top` that is gone or has changed."""
    top = top.resolve()
    for path in set(folder(settings).glob("*-????????????????.pixels")) - set(just_read):
        with contextlib.suppress(OSError, ValueError), _lock(path).acquire(blocking=False):
            # Version 0.1.0 wrote entries that anyone could read, and that name no images.
            if path.name.startswith("decoded-") or _has_deleted(path, top):
                _remove(path)


def _stamp(name: str, of_file: object) -> int:
    return digest(ascii((name, of_file)).encode())


def _listing(split: Split, stamps: np.ndarray) -> bytes:
    """Returns two lines: the folder that holds all the files, and what is known of each."""
    if not (split.is_files and split.size):
        return b""
    root = Path(split.root).resolve()
    folders = {os.path.normpath(root / each) for each in {*map(os.path.dirname, split.names)}}
    lines = os.path.commonpath(folders), [str(root), list(split.names), stamps.tolist()]
    return "\n".join(map(json.dumps, lines)).encode()


def _has_deleted(path: Path, top: Path) -> bool:
    with _files(path)[2].open() as listing:
        common = Path(json.loads(listing.readline()))
        if not (common.is_relative_to(top) or top.is_relative_to(common)):
            return False
        root, names, stamps = json.loads(listing.readline())
    below = str(top).rstrip(os.sep) + os.sep
    for name, stamp in zip(names, stamps, strict=True):
        file = os.path.normpath(f"{root}/{name}")
        if f"{file}{os.sep}".startswith(below) and stamp != _stamp(name, files.stamp(file)):
            return True
    return False


def _keep_only(records: np.ndarray, path: Path) -> np.ndarray:
    """Writes the entry anew. A process that has mapped the old pixels can go on reading them."""
    records, sizes = records.copy(), byte_counts(records) * (records["start"] != NOT_KEPT)
    with path.open("rb") as old:
        _remove(path)
        with open_privately(path) as pixels:
            for row in np.flatnonzero(sizes)[np.argsort(records["start"][sizes > 0])]:
                old.seek(records["start"][row])
                records["start"][row] = pixels.tell()
                pixels.write(old.read(sizes[row]))
    storage.sync(path)
    with open_privately(_files(path)[1]) as index:
        index.write(records[np.argsort(records["start"])].tobytes())
    return records


def open_privately(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab")


def _intact_records(path: Path) -> np.ndarray:
    """Returns the index, up to a record that is cut short or whose pixels are."""
    if not all(file.exists() for file in _files(path)[:2]):
        return np.zeros(0, RECORD)
    index = _files(path)[1]
    records = np.fromfile(index, RECORD, count=index.stat().st_size // RECORD.itemsize)
    return records[np.logical_and.accumulate(_ends(records) <= path.stat().st_size)]


def _ends(records: np.ndarray) -> np.ndarray:
    return np.where(records["start"] == NOT_KEPT, 0, records["start"] + byte_counts(records))


def _evict(cache: Path, limit: float) -> None:
    """Removes the entries that were used longest ago, until the rest are within `limit`."""
    with contextlib.suppress(FileNotFoundError):  # another process is at it too
        entries = sorted(cache.glob("images-*.pixels"), key=lambda path: path.stat().st_mtime)
        excess = sum(map(_size, entries)) - limit
        for path in entries:
            if excess > 0 and path not in _mapped:
                with contextlib.suppress(OSError), _lock(path).acquire(blocking=False):
                    excess -= _size(path)
                    _remove(path)


def _remove(path: Path) -> None:
    """A process that has mapped the pixels can go on reading them."""
    for file in reversed(_files(path)):
        file.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path) if file.exists())


def _files(path: Path) -> tuple[Path, Path, Path]:
    return path, path.with_suffix(".index"), path.with_suffix(".names")


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), mode=0o600)
