"""Tells photos from multi-channel images and sound, and fits the input to a sample of the files."""

import collections
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data.decoders import bands, decoding, deep, sound
from tf_ssl.data.decoders.decoding import UnreadableImage
from tf_ssl.data.listing import Encoded, Source, Split
from tf_ssl.data.spec import SAMPLE_RATE, InputSpec

T = TypeVar("T")

_FOR_THE_KIND, _FOR_THE_SCALE = 9, 200  # files
_SHORTEST, _LONGEST = 0.5, 4.0  # seconds of a window


def settings_for(source: Source, channels: tuple[int, ...] | None = None) -> dict[str, Any]:
    """Returns the fields of an `InputSpec` for this kind of file. Photos need none."""
    split = source.splits.get("train") or next(iter(source.splits.values()))
    kinds = [*map(kind_of, split.names)]
    kind = max(("photo", "array", "sound"), key=kinds.count)
    split = split.part(np.flatnonzero([each == kind for each in kinds]))
    if kind == "sound":
        if channels:
            raise UsageError("`channels` is for images. The channels of a recording are averaged.")
        return _for_sound(split, source.name)
    if channels or kind == "array" or (split.size and _has_more_bands(split)):
        return _for_bands(split, source.name, channels)
    return {}


def check_can_read(spec: InputSpec, name: str) -> None:
    if spec.seconds and not find_spec("soundfile"):
        raise UsageError(
            f'The recordings in {name} need the extra audio. In the clone: pip install ".[audio]"'
        )


def kind_of(name: str) -> str | None:
    if sound.has_suffix(name):
        return "sound"
    return (
        "photo" if decoding.has_image_suffix(name) else "array" if name.endswith(".npy") else None
    )


def _has_more_bands(split: Split) -> bool:
    def has_more(file: Encoded) -> bool:
        try:
            decoding.read_image(file, InputSpec(image_size=4))
        except UnreadableImage as error:
            if isinstance(error.__cause__, deep.MoreBands):
                return True
            raise
        return False

    tiffs = sum(name.lower().endswith((".tif", ".tiff")) for name in split.names)
    found = [*_sampled(split, _FOR_THE_KIND, has_more, "")] if 2 * tiffs > split.size else []
    return 2 * sum(found) > len(found)


def _for_bands(split: Split, name: str, channels: tuple[int, ...] | None) -> dict[str, Any]:
    found = [
        *_sampled(split, _FOR_THE_SCALE, lambda x: bands.extents(decoding.read_bands(x)), name)
    ]
    count = collections.Counter(map(len, found)).most_common(1)[0][0]
    if max(channels or [0]) > count:
        raise UsageError(f"`channels` counts from 1, and the images in {name} have {count}.")
    spec = InputSpec(file_channels=count, channels=channels)
    extents = np.array([each[spec.channel_indices] for each in found if len(each) == count])
    log.info(f"The images have {count} channels. Each of those in use gets a scale of its own.")
    ranges = bands.fitting_ranges(extents)
    return {"file_channels": count, "channel_ranges": ranges, "channel_count": len(ranges)}


def _for_sound(split: Split, name: str) -> dict[str, Any]:
    """A window holds nine in ten of the clips whole, within limits."""
    check_can_read(InputSpec(seconds=1.0), name)
    lengths = [*_sampled(split, _FOR_THE_SCALE // 4, lambda x: len(decoding.read_sound(x)), name)]
    seconds = np.clip(np.quantile(lengths, 0.9) / SAMPLE_RATE, _SHORTEST, _LONGEST)
    return {"seconds": round(float(seconds), 2), "channel_count": 1, "framing": "stretch"}


def _sampled(split: Split, count: int, measure: Callable[[Encoded], T], name: str) -> Iterator[T]:
    """Measures random files that can be read. With a `name`, it refuses a source that has none."""
    done, failure = 0, ""
    for row in np.random.default_rng(0).permutation(split.size)[: 3 * count]:
        try:
            if done < count:
                yield measure(split.fetch(row))
                done += 1
        except (UnreadableImage, OSError) as error:
            failure = f" ({split.root}{split.names[row]}: {error})"
    if name and not done:
        raise UsageError(f"{name} has no readable training file{failure}.")


def has_known_suffix(name: str) -> bool:
    return bool(kind_of(name))
