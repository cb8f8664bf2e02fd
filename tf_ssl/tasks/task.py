"""What a family of methods brings to a run: its splits, its defaults, its model and its scores."""

import abc
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import keras
import numpy as np

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, report_left_out, report_skipped
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.splits import Splits
from tf_ssl.evaluation import scoring
from tf_ssl.evaluation.verdict import Scores, verdict
from tf_ssl.runs import manifest
from tf_ssl.runs.config import RunConfig
from tf_ssl.runs.request import Request
from tf_ssl.tasks import defaults, initial_encoder, inputs
from tf_ssl.training import fitting, processor
from tf_ssl.training.devices import Devices

C = TypeVar("C", bound=RunConfig)
T = TypeVar("T", bound="Task[Any]")


class Task(abc.ABC, Generic[C]):
    """Making one reads the data and settles every setting of `config` but the length.

    Each step narrows `config` further: `choose_input`, `split`, `choose_batch_size`, `with_recipe`.
    """

    splits: Splits  # of the labelled images
    train: Dataset
    watched: Dataset  # scored during the run
    scored: Dataset  # at the start and the end; the training images, if there are no labels
    scored_on: str  # in words

    def __init__(self, request: Request, listed: inputs.Listed, devices: Devices) -> None:
        self.request, self.devices = request, devices
        self.config: C = request.config
        self.config = self.config.replace(**listed.input)
        if self.config.precision == "auto":
            self.config = self.config.replace(precision=devices.fastest_precision)
        self.is_pretrained = self.choose_input(listed)
        self.inputs = inputs.read(listed, self.config, request)
        self.data = self.inputs.get("labeled", self.inputs["data"])  # whose labels are scored
        self.config = self.config.replace(**self.data.spec.as_dict())
        self.split()
        if self.splits.only_copies and request.stored is None:  # format 1 allowed such runs
            raise UsageError(
                "Every held-out image is a copy of a training image, so no score could be trusted. "
                "Remove the copies from one side."
            )
        manifest.check_trained_rows(self.train.rows, request)
        if (size := self.choose_batch_size()) < (self.config.batch_size or 0):
            log.info(f"With {len(self.train)} images to train on, the batch is {size}.")
        self.config = self.config.replace(batch_size=size)
        if request.stored is None and initial_encoder.is_transformer(self.config):
            self.config = defaults.for_transformer(self.config)
        self.config = self.with_recipe()
        report_skipped(self.skipped)
        report_left_out(len(self.splits.copies), self.splits.related, self.data.unknown_classes)
        for note in self.splits.notes:
            log.info(note)

    def choose_input(self, listed: inputs.Listed) -> bool:
        """Settles the encoder and its input, and says whether it is pretrained."""
        count = listed.sources["data"].splits["train"].size
        # Workers may differ in speed, and must all choose the same network.
        speed = processor.relative_speed() if self.devices.replicas == 1 else 0
        config = defaults.with_encoder(self.config, listed.side, count, self.devices.on_gpu, speed)
        self.config, is_pretrained = initial_encoder.with_input(
            config, listed.side, self.devices.on_gpu
        )
        wants_best = is_pretrained and config.entry.family == "pretraining"
        self.config = self.config.with_defaults(keep_best=wants_best)
        return is_pretrained

    @abc.abstractmethod
    def split(self) -> None:
        """Sets the attributes above, and the settings that follow from the labels."""

    def choose_batch_size(self) -> int:
        machine = self.devices.on_gpu, self.devices.replicas
        return defaults.batch_size(self.config, len(self.train), *machine)

    @abc.abstractmethod
    def with_recipe(self) -> C:
        """Returns the config with the augmentation and optimizer that the user left open."""

    @abc.abstractmethod
    def model(self) -> Any:
        """Returns a new, built `Method`."""

    @abc.abstractmethod
    def evaluator(self, model: Any) -> "Evaluator[Any]": ...

    def trained_on(self) -> TrainedOn:
        """Returns the images whose labels the run learns."""
        return self.splits.record(self.train)

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.train) // self.config.batch_size, 1)

    @property
    def skipped(self) -> list[dict[str, str]]:
        files = [each for decoded in self.inputs.values() for each in decoded.skipped]
        return list({each["path"]: each for each in files}.values())


class Evaluator(abc.ABC, Generic[T]):
    """Scores one model at its start, during training and at its end. Test images choose nothing.

    A subclass sets up what `measure` needs before it calls this constructor.
    """

    most_at_start = math.inf  # test images, on which the start is scored
    starts_to_finish = 0.5  # what exporting takes, in units of the time to start training

    def __init__(self, task: T, model: Any, kept: keras.Model | None = None) -> None:
        """`kept` is the part of the model whose best weights are kept, if not all of it."""
        self.task, self.model, self.config = task, model, task.config
        self.best = BestWeights(kept or model, task.config.keep_best)
        clock = Budget()
        self.before = self.scores(self.latest)
        self.seconds_to_watch = clock.spent
        self._stride, first = 1, task.scored
        if first is not task.watched and len(first) > self.most_at_start:
            self._stride = math.ceil(len(first) / self.most_at_start)
            first = first[:: self._stride]
        self._starts = [self._measure_once(first)]
        self.seconds_to_test = self._stride * (clock.spent - self.seconds_to_watch)
        if (batches := self.training_batches()) is not None:
            with scoring.statistics_of(batches, model.encoder):
                self._starts.append(self.measure(first))

    @abc.abstractmethod
    def measure(self, images: Dataset) -> Any:
        """Runs the model as it is now. Returns `Scores`, or what `scores` makes those of."""

    def scores(self, measured: Any) -> Scores:
        return measured

    def merit(self, scores: Scores) -> float:
        """Returns what the best weights are chosen by."""
        return float(scores.per_image.mean())

    def training_batches(self) -> Iterable[np.ndarray] | None:
        """Returns a few, if the start is also to be scored with their batch-norm statistics."""
        return None

    def guesses(self) -> Sequence[Scores]:
        """Returns the scores of answers that ignore the image, which a model must beat too."""
        return ()

    @abc.abstractmethod
    def details(self) -> dict[str, Any]:
        """Returns the family's own entries of the summary. `final` and `guesses` come before."""

    @abc.abstractmethod
    def save(self) -> dict[str, np.ndarray]:
        """Saves the finished model in the run, and returns what the report shows of it."""

    @functools.cached_property
    def latest(self) -> Any:
        """The measure of the watched images. It is deleted whenever the weights have changed."""
        return self.measure(self.task.watched)

    def progress(self) -> Scores:
        del self.latest
        scores = self.scores(self.latest)
        self.best.note(self.merit(scores), fitting.steps_done(self.model))
        return scores

    def finalize(self) -> dict[str, Any]:
        """Puts the best weights back, and returns the scores and the verdict."""
        if self.best.restore():
            del self.latest
        self.final = self._measure_once(self.task.scored)
        after, starts = self.scores(self.final), [*map(self.scores, self._starts)]
        names = ("before", "before_with_statistics")
        summary: dict[str, Any] = {k: each.values for k, each in zip(names, starts, strict=False)}
        summary |= {"verdict": verdict(after, starts, self.guesses(), self._stride)}
        return summary | {"after": after.values, "weights_of_step": self.best.step} | self.details()

    def _measure_once(self, images: Dataset) -> Any:
        return self.latest if images is self.task.watched else self.measure(images)


class BestWeights:
    """Keeps the weights that scored best. The start must be beaten; later ties go to the later."""

    checkpoint_key, remembered = "Best", ("_score", "step", "_weights")

    def __init__(self, model: keras.Model, is_on: bool) -> None:
        self._model, self._is_on = model, is_on
        self._score, self.step, self._weights = -np.inf, 0, list[np.ndarray]()

    def note(self, score: float, step: int) -> None:
        if not self._is_on:
            self.step = step
        elif score > self._score or (score == self._score and self.step):
            self._score, self.step, self._weights = score, step, self._model.get_weights()

    def restore(self) -> bool:
        """Puts the best weights back, and says whether there were any."""
        if self._weights:
            self._model.set_weights(self._weights)
        return bool(self._weights)
