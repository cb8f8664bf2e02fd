"""Scores a dense model at each image's own size, and draws its answers."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from tf_ssl.data.annotations import maps
from tf_ssl.data.annotations.examples import AnnotatedSet, scaled
from tf_ssl.data.dataset import Dataset
from tf_ssl.evaluation import dense
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.dense.base import DenseMethod
from tf_ssl.report import overlays
from tf_ssl.runs import models
from tf_ssl.runs.config import DenseConfig
from tf_ssl.serving.dense import predict_function
from tf_ssl.tasks.task import Evaluator, Task

_SHOWN, _SHOWN_SIDE = 6, 400
_BLIND_IMAGES, _BLIND_SIZE = 200, (64, 64)


class _Result(NamedTuple):
    scores: Scores
    by_class: list[float | None]


class DenseEvaluator(Evaluator[Task[DenseConfig]]):
    def __init__(self, task: Task[DenseConfig], model: DenseMethod) -> None:
        self._annotated, self._answer = cast(AnnotatedSet, task.scored), predict_function(model)
        self._facts = self._annotated.examples.kind.facts
        super().__init__(task, model)

    def scores(self, measured: _Result) -> Scores:
        return measured.scores

    def merit(self, scores: Scores) -> float:
        return next(iter(scores.values.values()))

    def guesses(self) -> list[Scores]:
        """Any training beats a new head, so the verdict also asks for more than a fixed guess."""
        train = cast(AnnotatedSet, self.task.train)
        guesses = [*self._blind_guesses(train), *self._commonest_scored_class()]
        self._blind = [self.measure(self.task.scored, guess).scores for guess in guesses]
        return self._blind

    def details(self) -> dict[str, Any]:
        metric, score = next(iter(self.final.scores.values.items()))
        return {
            "task": self.config.method,
            "metric": metric,
            "score": score,
            "blind": self._blind[0].values if self._blind else None,
            "by_class": dict(zip(self.task.data.class_names, self.final.by_class, strict=True)),
        }

    def save(self) -> dict[str, np.ndarray]:
        """Shows images at even steps from the worst to the best."""
        models.save_transfer(self.model, self.config, names := self.task.data.class_names)
        order = np.argsort(self.final.scores.per_image, kind="stable")
        places = np.unique(np.linspace(0, len(order) - 1, _SHOWN).astype(int))
        shown, colours = self._annotated[order[places]], overlays.colours(np.arange(len(names)))
        drawn = {f"drawn_{i}": self._draw(row) for i, row in enumerate(shown.rows.tolist())}
        return drawn | {"drawn_names": np.array(list(shown.names)), "class_colours": colours}

    def measure(self, images: Dataset, guess: Callable[..., Any] | None = None) -> _Result:
        examples = cast(AnnotatedSet, images).examples
        metric: dense.Metric = dense.METRICS[self.config.method](**self._facts)
        per_image = [
            metric.add(
                examples.truth(row),
                guess(examples.seen[row].size) if guess else self._answer(examples.pixels(row)),
            )
            for row in images.rows.tolist()
        ]
        return _Result(Scores(metric.scores(), np.array(per_image)), metric.by_class())

    def _blind_guesses(self, images: AnnotatedSet) -> list[Callable[..., dense.Answer]]:
        """Returns the training images' commonest class or mean depth at each place; boxes none."""
        if (task := self.config.method) == "detection":
            return []
        rows, truth = images.sample(_BLIND_IMAGES, 0).rows.tolist(), images.examples.truth
        stack = np.stack([maps.resized(truth(row), _BLIND_SIZE) for row in rows])
        if task == "depth":
            mean = np.ma.masked_equal(stack, 0).mean(axis=0).filled(self._facts["typical_depth"])
            return [lambda size: {"depth": maps.resized(mean.astype(np.float32), size)}]
        votes = [(stack == i).sum(axis=0) for i in range(len(self.task.data.class_names))]
        commonest = np.array(self._facts["mask_values"], np.int32)[np.argmax(votes, axis=0)]
        return [lambda size: {"mask": maps.resized(commonest, size)}]

    def _commonest_scored_class(self) -> list[Callable[..., dense.Answer]]:
        """The scored images may lack the class that the training images would guess."""
        if self.config.method != "segmentation":
            return []
        rows = self._annotated.sample(_BLIND_IMAGES, 0).rows.tolist()
        stack = np.stack(
            [maps.resized(self._annotated.examples.truth(row), _BLIND_SIZE) for row in rows]
        )
        value = self._facts["mask_values"][np.bincount(stack[stack >= 0], minlength=1).argmax()]
        return [lambda size: {"mask": np.full(size[::-1], value)}]

    def _draw(self, row: int) -> np.ndarray:
        """Returns the image, the truth and the prediction."""
        examples = self._annotated.examples
        own, truth = examples.seen[row].size, examples.truth(row)
        pixels = examples.pixels(row, scaled(own, _SHOWN_SIDE))
        found = self._answer(examples.pixels(row))
        if "mask" in found:
            classes = np.searchsorted(self._facts["mask_values"], found["mask"])
            pair = [overlays.mask(pixels, each) for each in (truth, classes)]
        elif "depth" in found:
            pair = [overlays.depth(pixels, each, truth) for each in (truth, found["depth"])]
        else:
            rows = np.column_stack([found["boxes"], found["classes"], 0 * found["classes"]])
            sure = rows[found["scores"] >= dense.SURE]
            pair = [overlays.boxes(pixels, each, own) for each in (truth, sure)]
        return np.stack([pixels, *pair])
