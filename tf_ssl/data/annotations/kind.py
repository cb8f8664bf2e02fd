"""What reading needs to know of a task."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from tf_ssl.data.annotations.turning import Size

NO_CLASS = -1  # of a pixel that does not count, or of a row that holds no box
IGNORED = -2  # of a box in which nothing is right or wrong: a crowd, or a "difficult" object


class Kind(Protocol):
    """One task's annotations, from a file to what is scored and trained on."""

    facts: dict[str, Any]  # that the model needs to know, after `learn`
    settled: Mapping[str, Any] = MappingProxyType({})  # settings, for the run to record
    unknown: Sequence[str] = ()  # classes that no training image has

    def checked(self, annotation: Any, upright: Size) -> Any:
        """Takes what a file holds. Returns a `Map` or `Boxes`, or raises `UnreadableImage`."""

    def gist(self, annotation: Any) -> Any:
        """Returns as much of it as `learn` needs."""

    def labels(self, gist: Any) -> set[Any]:
        return set()

    def revised(self, train: Mapping[str, Any]) -> dict[str, Any]:
        """Returns settings that the training gists call for, with which all is read again."""
        return {}

    def learn(self, train: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
        """Takes the gists by path, and returns the class names."""

    def truth(self, annotation: Any) -> np.ndarray: ...

    def target(self, truth: np.ndarray, own: Size, size: Size, canvas: Size) -> np.ndarray:
        """Scales the truth from `own` to `size`, and fills it up to `canvas`."""
