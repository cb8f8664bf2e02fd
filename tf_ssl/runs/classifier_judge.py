"""Scores a classifier's heads, chooses one on validation images, and exports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.splits import Parts
from tf_ssl.evaluation import calibration, metrics, scoring
from tf_ssl.evaluation.features import Frozen
from tf_ssl.evaluation.verdict import Scores, over_chance, verdict
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.sla import SLA
from tf_ssl.report import pictures
from tf_ssl.runs import export, finished
from tf_ssl.runs.best import Best
from tf_ssl.runs.finished import Card


class _Result(NamedTuple):
    hits: dict[str, np.ndarray]  # per head, per image
    health: dict[str, float]
    labels: np.ndarray
    weights: np.ndarray  # of each image, in choices and verdicts

    def merit(self, head: str) -> float:
        return float(np.mean(self.hits[head] * self.weights))

    def best_head(self) -> str:
        return max(self.hits, key=self.merit)  # a tie goes to the cheapest

    def scores(self, head: str) -> Scores:
        accuracies = {name: float(hits.mean()) for name, hits in self.hits.items()}
        balanced = float(np.mean(self.hits[head] * metrics.balancing_weights(self.labels)))
        values = {"accuracy": accuracies[head], "balanced": balanced} | accuracies | self.health
        return Scores(
            values, self.hits[head] * self.weights, over_chance(self.hits[head], self.labels)
        )


class ClassifierJudge:
    """A `Judge`. Test images are scored at the start and the end, and choose nothing.

    A model that is trained to be balanced is also chosen and judged by balanced accuracy.
    """

    def __init__(
        self,
        model: Classifier,
        train: ImageSet,
        parts: Parts,
        augment: keras.Layer,
        values: Mapping[str, Any],
    ) -> None:
        self._model, self._values = model, values
        self._validation, self._final = parts.validation, parts.test or parts.validation
        self._sample = train.sample(256, values["seed"])
        self._augment = augment
        self._counts = np.bincount(train.labels, minlength=model.num_classes)
        self._frozen = Frozen(self._predict, values["image_size"], values["centre_crop"])
        self._logits = Frozen(
            lambda pixels, training: model.infer_all(pixels),
            values["image_size"],
            values["centre_crop"],
        )
        self._most_logits = min(2000, 2**23 // model.num_classes)
        self._features = Frozen(model.encoder, values["image_size"], values["centre_crop"])

        self.final_share = 0.5
        self.best = Best(model, values["keep_best"])
        self._latest = self._score(self._validation)
        self.before = self._latest.scores(self._latest.best_head())
        self._start = self._score(self._final) if parts.test else self._latest
        batches = (augment(self._sample[i::4].centres()) for i in range(min(4, len(train))))
        with scoring.statistics_of(batches, model.encoder):
            self._start_with_statistics = self._score(self._final)

    def progress(self) -> Scores:
        self._latest = self._score(self._validation)
        head = self._latest.best_head()
        self.best.note(self._latest.merit(head), self._model.steps_done)
        return self._latest.scores(head)

    def conclude(self) -> dict[str, Any]:
        kept = self._score(self._validation) if self.best.restore() else self._latest
        self._head = head = kept.best_head()
        final = kept if self._final is self._validation else self._score(self._final)
        after, before = final.scores(head), self._start.scores(head)
        guessing = Scores({}, final.weights * (final.labels == self._counts.argmax()))
        recalls = metrics.recalls(final.hits[head], final.labels, self._model.class_names)
        return {
            "before": before.values,
            "after": after.values,
            "validation": kept.scores(head).values,
            "verdict": verdict(
                after, [before, self._start_with_statistics.scores(head)], [guessing]
            ),
            "classes": [
                each | {"trained_on": int(count)}
                for each, count in zip(recalls, self._counts, strict=True)
            ],
            "balance": self._values["balance"],
            "head": head,
            "passes_per_image": self._model.passes(head),
            "weights_of_step": self.best.step,
            "transforms_not_told_apart": self._not_told_apart(),
        }

    def export(self, run_dir: Path) -> None:
        validation = self._validation.sample(self._most_logits, seed=0)
        self._card = Card(
            description=f"the run's own {self._values['method']} classifier",
            class_names=list(self._model.class_names),
            is_multi_label=False,
            head=self._head,
            calibration={
                head: calibration.fit(logits, validation.labels)
                for head, logits in self._logits(validation).items()
            },
            data=finished.lasting_name(self._values["data"]),
            is_default=True,
            input={name: self._values[name] for name in finished.INPUT_SETTINGS},
        )
        export.save_own_classifier(self._model, self._card, run_dir)

    def pictures(self) -> dict[str, np.ndarray]:
        images = self._final.sample(self._most_logits, seed=0)
        logits = self._logits(images)[self._head] / self._card.temperature
        probabilities = calibration.probabilities(logits, is_multi_label=False)
        shown = pictures.views(self._sample, [self._augment])
        return shown | pictures.errors(images, images.labels, probabilities, self._card.class_names)

    def _predict(self, pixels: Any, training: bool) -> dict[str, Any]:
        logits = self._model.infer_all(pixels)
        return {head: ops.argmax(each, axis=1) for head, each in logits.items()}

    def _score(self, images: ImageSet) -> _Result:
        predictions = self._frozen(images)
        hits = {head: 1.0 * (predictions[head] == images.labels) for head in self._model.heads}
        # On training images, since one or two held-out ones would always look collapsed.
        health, labels = scoring.health(self._features(self._sample)), images.labels
        weights = metrics.balancing_weights(labels) if self._model.balance else np.ones(len(labels))
        return _Result(hits, health, labels, weights)

    def _not_told_apart(self) -> list[str]:
        model = self._model
        if not isinstance(model, SLA):
            return []

        def evidence(pixels: Any, training: bool) -> Any:
            return ops.logsumexp(model.forward(pixels, training)[1], axis=2)  # over the classes

        frozen = Frozen(evidence, self._values["image_size"], self._values["centre_crop"])
        evidence_bmm = frozen(self._validation.sample(1000, seed=0))
        return [str(model.transforms[j]) for j in scoring.taken_for_the_original(evidence_bmm)]
