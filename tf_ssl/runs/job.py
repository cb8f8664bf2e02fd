"""What a run needs from a family of methods: its data, its model, and a way to judge it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.splits import Parts
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.method import Method
from tf_ssl.runs.best import Best


class Judge(Protocol):
    """Follows one model from before its first step."""

    before: Scores
    best: Best
    final_share: float  # of the time that it took to start: what the final score will take

    def progress(self) -> Scores:
        """Scores the model as it is now, on validation images if there are any."""

    def conclude(self) -> dict[str, Any]:
        """Returns the summary's `before`, `after` and `verdict`, and any entries of its own."""

    def export(self, run_dir: Path) -> None: ...

    def pictures(self) -> dict[str, np.ndarray]:
        """Returns what the report shows of the concluded model, beyond its embeddings."""


class Job(Protocol):
    scored: ImageSet  # at the end; the training images, if there are no labels
    scored_on: str  # in words
    parts: Parts  # of the labelled images
    settled: dict[str, Any]  # settings that the data decided, over the user's

    @property
    def train(self) -> ImageSet: ...

    def defaults(
        self, values: Mapping[str, Any], on_gpu: bool, is_trained: bool
    ) -> dict[str, Any]: ...

    def model(self, values: Mapping[str, Any]) -> Method:
        """Returns a new, built model."""

    def judge(self, model: Any, values: Mapping[str, Any]) -> Judge: ...
