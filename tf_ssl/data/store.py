"""Serves the pixels of a split: from the cache, or decoded anew where they did not fit in it."""

import concurrent.futures
from collections.abc import Iterator

import joblib
import numpy as np
import PIL
from PIL import Image
from tqdm import tqdm

from tf_ssl.data import cache
from tf_ssl.data.decoding import Picture, UnreadableImage, read_image
from tf_ssl.data.listing import Split, digest
from tf_ssl.data.settings import CacheSettings, PixelRule
from tf_ssl.errors import UsageError
from tf_ssl.version import VERSION

_IMAGES_PER_TASK = 16
_THREADS = min(joblib.cpu_count(), 32)
# Threads suffice, as Pillow releases the interpreter lock.
POOL = concurrent.futures.ThreadPoolExecutor(_THREADS)


class PixelStore:
    """The images of `split` at the shorter side `side`, read back as squares.

    Making it reads every file that the cache does not know, so `records` and `failures` are whole.
    """

    def __init__(self, split: Split, side: int, ranges: PixelRule, settings: CacheSettings) -> None:
        self.split, self.side, self.ranges, self._settings = split, side, ranges, settings
        self.failures: dict[int, str] = {}  # the reason, by row
        key = (side, ranges, VERSION, PIL.__version__)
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
                "Give another --cache_dir, or a lower --cache_gb."
            ) from error
        kept = self.records["start"] != cache.NOT_KEPT
        self.streamed = split.size - len(self.failures) - int(kept.sum())
        self._all_square = self._pixels.size % (3 * side**2) == 0 and bool(
            (self.records["shape"][kept] == side).all()
            and not (self.records["start"][kept] % (3 * side**2)).any()
        )

    def squares(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns [B, side, side, 3], cut at `places` in [0, 1) along each longer side."""
        side, records = self.side, self.records[rows]
        starts, missing = records["start"], records["start"] == cache.NOT_KEPT
        if self._all_square and not missing.any():
            return self._pixels.reshape(-1, side, side, 3)[starts // (3 * side**2)]
        decoded = POOL.map(self._read_again, rows[missing])
        corners = (places[:, None] * (records["shape"] - side + 1)).astype(int)
        squares = np.empty((len(rows), side, side, 3), np.uint8)
        ends = starts + cache.byte_counts(records)
        for i, (top, left) in enumerate(corners):
            pixels = next(decoded) if missing[i] else self._pixels[starts[i] : ends[i]]
            squares[i] = pixels.reshape(*records["shape"][i], 3)[top:, left:][:side, :side]
        return squares

    def part_at(self, rows: np.ndarray, side: int) -> "PixelStore":
        """Returns a store of `rows` alone, at another side."""
        split, chosen = self.split, rows.tolist()
        part = split._replace(
            origin=f"{split.origin}#{digest(rows.tobytes())}",
            names=[split.names[row] for row in chosen],
            class_names=[split.class_names[row] for row in chosen],
            fetch=lambda i: split.fetch(chosen[i]),
            stamp=lambda i: split.stamp(chosen[i]),
            home=None,
            annotation=None,
        )
        return PixelStore(part, side, self.ranges, self._settings)

    def _read(self, row: int) -> Picture | str:
        try:
            return read_image(self.split.fetch(row), self.side, self.ranges)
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
            "Put it back, and run the command again."
        )

    def _survey(self, rows: np.ndarray) -> Iterator[tuple[int, Picture | str]]:
        """Yields each row, in order, with its picture or the reason why it cannot be read."""
        per_round = 4 * _THREADS * _IMAGES_PER_TASK  # rounds keep the queue short
        bar = tqdm(desc="Reading", total=len(rows), unit=" images", leave=False, disable=None)
        with bar:
            for start in range(0, len(rows), per_round):
                work = rows[start : start + per_round].tolist()
                tasks = np.array_split(work, -(-len(work) // _IMAGES_PER_TASK))
                results = POOL.map(lambda task: [self._read(row) for row in task], tasks)
                yield from zip(work, (each for part in results for each in part), strict=True)
                bar.update(len(work))

    def _describe(self, row: int, picture: Picture) -> None:
        pixels, side = picture.pixels, self.side
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        gray = Image.fromarray(pixels).convert("L")
        thumbnail = gray.resize((4, 4), Image.Resampling.BOX, (left, top, left + side, top + side))
        self.records[row] = (
            self.records["stamp"][row],
            cache.NOT_KEPT,
            pixels.shape[:2],
            digest(pixels.tobytes()),
            np.frombuffer(thumbnail.tobytes(), np.uint8),
            *(picture.extent or (-1, 0, 0, 0)),
        )
