"""Scores a dense model at each image's own size, draws its answers, and exports it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from tf_ssl.data.dense import maps
from tf_ssl.data.dense.examples import AnnotatedSet, scaled
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.splits import Parts
from tf_ssl.evaluation import dense
from tf_ssl.evaluation.verdict import Scores, verdict
from tf_ssl.methods.dense import serving
from tf_ssl.methods.dense.task import Task
from tf_ssl.report import overlays
from tf_ssl.runs import export
from tf_ssl.runs.best import Best

_MOST_WATCHED, _MOST_CHOOSING = 50, 500  # images scored during the run
_SHOWN, _SHOWN_SIDE = 6, 400
_BLIND_IMAGES, _BLIND_SIZE = 200, (64, 64)


class _Result(NamedTuple):
    scores: Scores
    by_class: list[float | None]


class DenseJudge:
    """A `Judge`. Test images choose nothing."""

    def __init__(
        self,
        model: Task,
        train: AnnotatedSet,
        parts: Parts,
        class_names: list[str],
        values: Mapping[str, Any],
    ) -> None:
        self._model, self._train, self._values = model, train, values
        self._class_names, self._facts = class_names, train.examples.kind.facts
        self._answer = serving.answerer(model)
        self._scored = cast(AnnotatedSet, parts.test or parts.validation)
        most = _MOST_CHOOSING if values["keep_best"] else _MOST_WATCHED
        self._watched = (parts.validation or parts.test).sample(most, seed=0)
        self.final_share = len(self._scored) / (len(self._scored) + len(self._watched))
        self.best = Best(model, values["keep_best"])
        self._start, self.before = self._score(self._scored), self._score(self._watched).scores

    def progress(self) -> Scores:
        scores = self._score(self._watched).scores
        self.best.note(next(iter(scores.values.values())), self._model.steps_done)
        return scores

    def conclude(self) -> dict[str, Any]:
        self.best.restore()
        self._after = after = self._score(self._scored)
        # Any training beats a new head, so the verdict also asks for more than a fixed guess.
        guesses = [*self._blind_guesses(self._train), *self._commonest_scored_class()]
        blind = [self._score(self._scored, guess).scores for guess in guesses]
        metric, score = next(iter(after.scores.values.items()))
        return {
            "task": self._values["method"],
            "metric": metric,
            "score": score,
            "before": self._start.scores.values,
            "after": after.scores.values,
            "blind": blind[0].values if blind else None,
            "verdict": verdict(after.scores, [self._start.scores], blind),
            "weights_of_step": self.best.step,
            "by_class": dict(zip(self._class_names, after.by_class, strict=True)),
        }

    def export(self, run_dir: Path) -> None:
        export.save_dense(self._model, self._values, run_dir)

    def pictures(self) -> dict[str, np.ndarray]:
        """Shows images at even steps from the worst to the best."""
        order = np.argsort(self._after.scores.per_image, kind="stable")
        shown = self._scored[order[np.unique(np.linspace(0, len(order) - 1, _SHOWN).astype(int))]]
        drawn = {f"drawn_{i}": self._draw(row) for i, row in enumerate(shown.rows.tolist())}
        colours = overlays.colours(np.arange(len(self._class_names)))
        return drawn | {"drawn_names": np.array(list(shown.names)), "class_colours": colours}

    def _score(self, images: ImageSet, guess: Callable[..., Any] | None = None) -> _Result:
        examples = cast(AnnotatedSet, images).examples
        metric: dense.Metric = dense.METRICS[self._values["method"]](**self._facts)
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
        if (task := self._values["method"]) == "detection":
            return []
        rows, truth = images.sample(_BLIND_IMAGES, 0).rows.tolist(), images.examples.truth
        stack = np.stack([maps.resized(truth(row), _BLIND_SIZE) for row in rows])
        if task == "depth":
            mean = np.ma.masked_equal(stack, 0).mean(axis=0).filled(self._facts["typical_depth"])
            return [lambda size: {"depth": maps.resized(mean.astype(np.float32), size)}]
        votes = [(stack == i).sum(axis=0) for i in range(len(self._class_names))]
        commonest = np.array(self._facts["mask_values"], np.int32)[np.argmax(votes, axis=0)]
        return [lambda size: {"mask": maps.resized(commonest, size)}]

    def _commonest_scored_class(self) -> list[Callable[..., dense.Answer]]:
        """The scored images may lack the class that the training images would guess."""
        if self._values["method"] != "segmentation":
            return []
        rows = self._scored.sample(_BLIND_IMAGES, 0).rows.tolist()
        stack = np.stack(
            [maps.resized(self._scored.examples.truth(row), _BLIND_SIZE) for row in rows]
        )
        value = self._facts["mask_values"][np.bincount(stack[stack >= 0], minlength=1).argmax()]
        return [lambda size: {"mask": np.full(size[::-1], value)}]

    def _draw(self, row: int) -> np.ndarray:
        """Returns the image, the truth and the prediction."""
        examples = self._scored.examples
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
