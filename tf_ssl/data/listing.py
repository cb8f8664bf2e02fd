"""What a source holds, before any of it is decoded."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tf_ssl.data.decoding import Encoded


class Item(NamedTuple):
    path: str  # or another name, for an image that is no file
    image: Encoded
    class_name: str | None


class Split(NamedTuple):
    size: int
    items: Callable[[], Iterable[Item]]
    sample: Callable[[], Iterable[Item]]  # the same items, in an order whose start is typical


class Source(NamedTuple):
    name: str
    splits: dict[str, Split]  # "train", and perhaps "val" and "test"
    notes: Sequence[str] = ()  # to tell the user
