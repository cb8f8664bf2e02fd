"""Serves the pixels of a split: from the cache, or decoded anew where they did not fit in it."""

import concurrent.futures
import math
from collections.abc import Iterator

import joblib
import numpy as np
import PIL
from PIL import Image

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import progress_bar
from tf_ssl.data import cache
from tf_ssl.data.decoders.decoding import Picture, UnreadableImage, read_image
from tf_ssl.data.listing import Split, digest
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.version import VERSION

_IMAGES_PER_TASK = 16
_THREADS = min(joblib.cpu_count(), 32)
# Threads suffice, as Pillow releases the interpreter lock.
POOL = concurrent.futures.ThreadPoolExecutor(_THREADS)


class PixelStore:
    """The images of `split`, decoded for `spec`.

    Making it reads every file that the cache does not know, so `records` and `failures` are whole.
    """

    def __init__(self, split: Split, spec: InputSpec, settings: CacheSettings) -> None:
        self.split, self.spec, self._settings = split, spec, settings
        self.shape, self.side = (
            (*spec.decoded_shape, spec.decoded_channels),
            max(spec.decoded_shape),
        )
        self.failures: dict[int, str] = {}  # the reason, by row
        key = (spec.decoding, VERSION, PIL.__version__)
        try:
            with cache.open_entry(split, key, settings) as entry:
                self.records, self.cache_file = entry.records, entry.path
                for row, picture in self._survey(entry.to_read()):
                    if isinstance(picture, str):
                        self.failures[row] = picture
                    else:
                        self._describe(row, picture)
                        entry.keep(row, picture.pixels)
                self._pixels = entry.pixels()
        except OSError as error:
            raise UsageError(
                f"Cannot keep decoded images in {cache.folder(settings)}: {error.strerror}. "
                "Give another `cache_dir`, or a lower `cache_gb`."
            ) from error
        kept = self.records["start"] != cache.NOT_KEPT
        self.streamed = split.size - len(self.failures) - int(kept.sum())
        self._size = math.prod(self.shape)
        self._is_uniform = self._pixels.size % self._size == 0 and bool(
            (self.records["shape"][kept] == self.shape).all()
            and not (self.records["start"][kept] % self._size).any()
        )

    def windows(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns [B, *shape]. A longer image is cut at its entry of `places`, in [0, 1)."""
        (height, width, _), records = self.shape, self.records[rows]
        starts, missing = records["start"], records["start"] == cache.NOT_KEPT
        if self._is_uniform and not missing.any():
            return self._pixels.reshape(-1, *self.shape)[starts // self._size]
        decoded = POOL.map(self._read_again, rows[missing])
        corners = (places[:, None] * (records["shape"] - self.shape + 1)).astype(int)
        windows = np.empty((len(rows), *self.shape), np.uint8)
        ends = starts + cache.byte_counts(records)
        for i, (top, left, _) in enumerate(corners):
            pixels = next(decoded) if missing[i] else self._pixels[starts[i] : ends[i]]
            windows[i] = pixels.reshape(records["shape"][i])[top:, left:][:height, :width]
        return windows

    def part_at(self, rows: np.ndarray, spec: InputSpec) -> "PixelStore":
        """Returns a store of `rows` alone, decoded for another `spec`."""
        return PixelStore(self.split.part(rows), spec, self._settings)

    def _read(self, row: int) -> Picture | str:
        try:
            return read_image(self.split.fetch(row), self.spec)
        except (UnreadableImage, OSError) as error:
            return str(error)

    def _read_again(self, row: int) -> np.ndarray:
        picture = self._read(row)
        if isinstance(picture, Picture):
            if digest(picture.pixels.tobytes()) == self.records["digest"][row]:
                return picture.pixels
            picture = "it shows something else"
        raise UsageError(
            f"{self.split.root}{self.split.names[row]} changed while it was in use: {picture}. "
            "Put it back, and start again."
        )

    def _survey(self, rows: np.ndarray) -> Iterator[tuple[int, Picture | str]]:
        """Yields each row, in order, with its picture or the reason why it cannot be read."""
        per_round = 4 * _THREADS * _IMAGES_PER_TASK  # rounds keep the queue short
        with progress_bar(desc="Reading", total=len(rows), unit=" images", delay=1) as bar:
            for start in range(0, len(rows), per_round):
                work = rows[start : start + per_round].tolist()
                tasks = np.array_split(work, -(-len(work) // _IMAGES_PER_TASK))
                results = POOL.map(lambda task: [self._read(row) for row in task], tasks)
                yield from zip(work, (each for part in results for each in part), strict=True)
                bar.update(len(work))

    def _describe(self, row: int, picture: Picture) -> None:
        pixels, (height, width, _) = picture.pixels, self.shape
        top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
        gray = Image.fromarray(
            pixels if pixels.shape[2] == 3 else np.uint8(pixels.mean(axis=2))
        ).convert("L")
        thumbnail = gray.resize(
            (4, 4), Image.Resampling.BOX, (left, top, left + width, top + height)
        )
        self.records[row] = (
            self.records["stamp"][row],
            cache.NOT_KEPT,
            pixels.shape,
            digest(pixels.tobytes()),
            np.frombuffer(thumbnail.tobytes(), np.uint8),
            *(picture.extent or (-1, 0, 0, 0)),
        )
