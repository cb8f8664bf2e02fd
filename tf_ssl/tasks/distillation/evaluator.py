"""Scores a student against its teacher, and sets their sizes and latencies side by side."""

import contextlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special
from sklearn.preprocessing import normalize

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.listing import Source
from tf_ssl.evaluation import calibration, inference, scoring
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.baselines import with_head
from tf_ssl.methods.distill import Distill
from tf_ssl.networks.encoders import at_shape
from tf_ssl.report import pictures
from tf_ssl.runs import models
from tf_ssl.serving import answers, formats
from tf_ssl.serving.predictor import Predictor
from tf_ssl.tasks import building
from tf_ssl.tasks.task import Evaluator

_MOST_TESTED, _DRAWS = 500, 10


class StudentEvaluator(Evaluator[Any]):
    """`agreement` is the share of images that get the teacher's class."""

    def __init__(self, task: Any, model: Distill) -> None:
        self._outputs = Batched(model.outputs, task.config)
        self._tries_int8 = bool(model.class_head and find_spec("ai_edge_litert"))
        self._tries_int8 &= not task.config.is_sound
        self.starts_to_finish = 0.5 + 1.5 * self._tries_int8
        super().__init__(task, model)

    def measure(self, images: Any) -> Scores:
        found = self._outputs(images)
        target, logits = np.split(images.answers, [found["prediction"].shape[1]], axis=1)
        each = np.sum(normalize(np.nan_to_num(found["prediction"])) * normalize(target), axis=1)
        values = {"cosine": float(each.mean())}
        if self.model.class_head:
            each = 1.0 * (found["logits"].argmax(axis=1) == logits.argmax(axis=1))
            values = {"agreement": float(each.mean())} | values
        return Scores(values | scoring.collapse_metrics(found["embedding"]), each)

    def details(self) -> dict[str, Any]:
        teacher, known = self.task.teacher, self.task.teachers_summary
        student = self._student = self._as_predictor()
        rows = [
            {"name": "teacher", "agreement": 1.0 if teacher.metadata else None}
            | {"megabytes": known.get("megabytes") or models.megabytes(teacher.network)}
            | {"milliseconds": known.get("milliseconds") or teacher.batched.milliseconds()},
            {"name": "student", "agreement": self.final.values.get("agreement")}
            | {"megabytes": models.megabytes(student.network)}
            | {"milliseconds": student.batched.milliseconds()},
        ]
        tested = [_tested(each, self.task.teachers_test) for each in (teacher, student)]
        for row, scored in zip(rows, tested, strict=True):
            row["accuracy"] = scored and scored.result["score"]
        if self._tries_int8:
            with contextlib.suppress(UsageError):  # LiteRT cannot express every encoder
                rows.append(self._in_int8(student, tested[1]))
        return {"sizes": rows}

    def save(self) -> dict[str, np.ndarray]:
        config, student = self.config, self._student
        if student.metadata:
            arguments = student.metadata, config.input, Path(config.run_dir), student.familiar
            models.save_own_classifier(self._classifier, *arguments)
        else:
            models.save_encoder(self.model.encoder, config.input, Path(config.run_dir))
        return pictures.views(self.task.train, [building.augment(config)])

    def _as_predictor(self) -> Predictor:
        """The student is calibrated on labels that are drawn from the teacher's probabilities."""
        task, spec = self.task, self.config.input
        if not (about := task.teacher.metadata):
            return models.as_predictor(lambda: self.model.encoder, spec)
        logits, fitted = self._outputs(task.scored)["logits"], calibration.Calibration()
        if not about.is_multi_label:
            shares = special.softmax(task.scored.answers[:, -logits.shape[1] :], axis=1)
            places = (np.arange(_DRAWS)[:, None, None] + 0.5) / _DRAWS
            labels = np.argmax(shares.cumsum(axis=1) > places, axis=2).ravel()
            fitted = calibration.fit(np.tile(logits, (_DRAWS, 1)), labels)
        about = about._replace(
            description=f"a student of {about.description}",
            head="accuracy",
            calibration={"accuracy": fitted},
            padding=0,
        )
        head = self.model.class_head.get_weights()
        self._classifier = with_head(
            at_shape(self.model.encoder, spec.shape), head, about.class_names
        )
        model = Predictor(lambda: self._classifier.inference_model(about), spec, about)
        model.trained_on, model.reading = task.trained_on(), task.teacher.reading
        model.familiar = Familiar.of(
            lambda x: self._outputs(x)["embedding"], task.scored, task.train
        )
        return model

    def _in_int8(self, student: Predictor, tested: answers.Scored | None) -> dict[str, Any]:
        framed, held = Batched(lambda pixels: pixels, student.input), self.task.scored

        def classes(run: Callable[[np.ndarray], np.ndarray], images: Dataset) -> np.ndarray:
            return np.array([run(each[None]).argmax() for each in framed(images)])

        with storage.scratch() as folder:
            sample = framed(self.task.train.sample(100, seed=0))
            run = formats.litert(student, file := folder / "student.tflite", sample)
            taught = held.answers[:, -len(student.class_names) :].argmax(axis=1)
            row = {"name": "student in int8", "megabytes": file.stat().st_size / 1e6}
            row["agreement"] = float(np.mean(classes(run, held) == taught))
            row["milliseconds"] = inference.milliseconds(lambda: run(sample[:1]))
            row["accuracy"] = None
            if tested and tested.targets.ndim == 1:
                row["accuracy"] = float(np.mean(classes(run, tested.images) == tested.targets))
        return row


def _tested(model: Predictor, source: Source | None) -> answers.Scored | None:
    if source:
        rows = np.random.default_rng(0).permutation(source.splits["test"].size)[:_MOST_TESTED]
        sample = source.splits | {"test": source.splits["test"].part(np.sort(rows))}
        with contextlib.suppress(UsageError):
            return answers.score([model], source._replace(splits=sample))
    return None
