"""Chooses the student, and has the teacher answer as many views as its share of the time allows."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.extmath import randomized_svd

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, progress_bar
from tf_ssl.data import sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders.bands import resized
from tf_ssl.data.groups import Groups
from tf_ssl.data.layouts import files
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source
from tf_ssl.data.sampling import Labels
from tf_ssl.data.spec import CacheSettings, Ranges, ReadingSettings
from tf_ssl.methods.distill import Distill
from tf_ssl.networks import catalog
from tf_ssl.networks.published import hub
from tf_ssl.runs import manifest, models
from tf_ssl.runs.config import DistillationConfig, FrozenConfig
from tf_ssl.runs.finished import Run
from tf_ssl.serving.predictor import Predictor
from tf_ssl.tasks import building, defaults, initial_encoder, inputs
from tf_ssl.tasks.distillation.evaluator import StudentEvaluator
from tf_ssl.tasks.task import Task

# Of the time. Further views only help a student that has time for many epochs.
_FOR_FIRST_VIEWS, _FOR_FURTHER_VIEWS = 0.35, 0.08
_CHUNK, _MOST_HELD_OUT = 64, 300
_DIRECTIONS = 256  # of the teacher's features, that the student predicts
# Each student, largest first, with its megabytes and its number of features.
_STUDENTS = {catalog.MOBILENET: (3.8, 576), "fastnet": (2.0, 128), "resnet8": (0.35, 64)}


@dataclasses.dataclass(frozen=True)
class Taught(Dataset):
    """Views of images. A label is the view's row in `answers`: view by view, image by image."""

    answers: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    images_per_view: int = 1

    @property
    def targets(self) -> Labels:
        return lambda indices: self.answers[self.labels[indices]]

    def windows(self, indices: np.ndarray, places: np.ndarray) -> np.ndarray:
        pixels = super().windows(indices, places)
        for i, view in enumerate(self.labels[indices] // self.images_per_view):
            if view:
                pixels[i] = resized(_corner(pixels[i], view), pixels.shape[2:0:-1])
        return pixels


class Distillation(Task[DistillationConfig]):
    scored: Taught

    def choose_input(self, listed: inputs.Listed) -> bool:
        config, on_gpu = self.config, self.devices.on_gpu
        if catalog.find(config.teacher):
            source, self.teachers_summary = listed.sources["data"], dict[str, Any]()
            self.teacher = initial_encoder.predictor(config.teacher, None, source, on_gpu)
        else:
            run = Run.open(config.teacher)
            if not (config.classifier or self.request.stored) and run.classifiers():
                config = config.replace(classifier=run.classifier().name)  # for a resumed run too
            self.teacher, self.teachers_summary = _teacher(run, config.classifier), run.summary
        self.teacher.reading = ReadingSettings.pick(CacheSettings.pick(config))
        spec = self.teacher.input
        config = config.with_defaults(framing=spec.framing, **Ranges.pick(spec).as_dict())
        config = config.replace(**spec.like())
        if not config.encoder:
            config = config.replace(encoder=_student(config, len(self.teacher.class_names)))
        if config.encoder == catalog.MOBILENET and not (on_gpu or config.is_sound):
            config = config.with_defaults(image_size=min(max(listed.side, 96), 128))
        self.config, is_pretrained = initial_encoder.with_input(config, listed.side, on_gpu)
        self.config = self.config.with_defaults(keep_best=False)
        return is_pretrained

    def split(self) -> None:
        self.config = config = self.config.with_defaults(held_out=0.1)
        pool = self.data.splits["train"]
        self.teachers_test = _test_images(self.teacher)
        if self.teachers_test and (source := self.teachers_test.splits["test"]).size:
            scored = sources.readable(source, pool.store.spec, config)[0]
            rule = self.teacher.trained_on.group_by or "none"
            pool = splits.apart_from(pool, scored, Groups(rule, self.teacher.class_names, (), True))
        self.splits = splits.Splits(
            pool, pool[:0], pool[:0], pool.digests[:0], 0, False,
            Groups("none"), [],
        )  # fmt: skip
        if len(pool) < 4:
            raise UsageError(f"A student needs more than the {len(pool)} images of `data`.")
        pool = pool[np.random.default_rng(config.seed).permutation(len(pool))]
        count = int(np.clip(config.held_out * len(pool), 2, _MOST_HELD_OUT))
        held, pool = pool[:count], pool[count:]
        answers, widths = self._answers(held, pool)
        self.config, self._widths = config.replace(teacher_passes=len(answers) - count), widths

        def taught(images: Dataset, own: np.ndarray) -> Taught:
            rows = np.resize(images.rows, len(own))
            return Taught(images.store, rows, np.arange(len(own)), False, own, len(images))

        self.train, self.scored = taught(pool, answers[count:]), taught(held, answers[:count])
        self.watched, self.scored_on = (
            self.scored,
            f"{count:,} held-out images, against the teacher",
        )
        log.info(f"The teacher has answered {len(self.train):,} views of {len(pool):,} images.")

    def trained_on(self) -> TrainedOn:
        return self._taught_at_second_hand

    @functools.cached_property
    def _taught_at_second_hand(self) -> TrainedOn:
        """The student learns the teacher's labels at second hand, and sees other pixels."""
        record = self.teacher.trained_on
        split = files.split_of(Path(), record.paths, [None] * len(record.paths))
        images = sources.readable(split, self.config.input, CacheSettings(cache_gb=0))[0]
        return TrainedOn.of(images, Groups("none")) | record if images else record

    def with_recipe(self) -> DistillationConfig:
        has_up = self.teachers_summary.get("has_up") is not False
        return defaults.distillation(self.config, self.is_pretrained, has_up)

    def model(self) -> Distill:
        is_multi_label = bool(self.teacher.metadata and self.teacher.metadata.is_multi_label)
        student = initial_encoder.make(self.config)
        return building.method(
            self.config, student, teacher=self._widths, is_multi_label=is_multi_label
        )

    def evaluator(self, model: Distill) -> StudentEvaluator:
        return StudentEvaluator(self, model)

    def _answers(self, held: Dataset, pool: Dataset) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns features and logits side by side. A run that is resumed takes as many again."""
        config, teacher = self.config, self.teacher
        most = config.teacher_passes or len(pool) * (1 if config.is_sound else config.views)
        is_timed, clock = config.minutes and not config.teacher_passes, Budget()

        def has_time(done: int) -> bool:
            share = _FOR_FIRST_VIEWS if done < len(pool) else _FOR_FURTHER_VIEWS
            return not (is_timed and done) or clock.spent < 60 * share * (config.minutes or 0)

        found, done = [teacher.outputs(held.decoded_for(teacher.input))], 0
        with progress_bar(in_logs=True, total=most, desc="Asking the teacher") as bar:
            while done < most and has_time(done):
                view, start = divmod(done, len(pool))
                images = pool[start : start + _CHUNK].decoded_for(teacher.input)
                found.append(teacher.outputs(_corner(images.centres(), view) if view else images))
                done += len(images)
                bar.update(len(images))
        features = np.concatenate([each["embedding"] for each in found])
        features -= features.mean(axis=0)  # or every cosine would be near 1 from the start
        directions = randomized_svd(features[:5000], _DIRECTIONS, n_iter=2, random_state=0)[2]
        logits = np.concatenate([each.get("logits", each["embedding"][:, :0]) for each in found])
        return np.hstack([features @ directions.T, logits]), (len(directions), logits.shape[1])


def _corner(pixels: np.ndarray, view: int) -> np.ndarray:
    """Views 1 to 4 are the corners at three quarters of the side, and 5 to 8 their mirrors."""
    height, width = pixels.shape[-3:-1]
    top, left = (view & 1) * (height // 4), (view >> 1 & 1) * (width // 4)
    corner = pixels[..., top : top + height - height // 4, left : left + width - width // 4, :]
    return np.ascontiguousarray(corner[..., ::-1, :] if view > 4 else corner)


def _teacher(run: Run, classifier: str | None) -> Predictor:
    if classifier:
        model = models.classifier_of(run.classifier(classifier), run)
    else:
        model = models.encoder_of(run)
    if isinstance(run.config, FrozenConfig) and model.cached_as:
        model.cached_as = run.config.cached_as()  # in the precision that auto embedded in
    model.trained_on |= manifest.encoder_trained_on(run.encoder_file)
    return model


def _test_images(teacher: Predictor) -> Source | None:
    """Returns the test split beside the teacher's labels, if there is one."""
    if not (teacher.metadata and sources.exists(teacher.metadata.data)):
        return None
    source = sources.open_source(teacher.metadata.data)
    # The teacher's own record knows its training images, so they need not be read.
    parts = source.splits | {"train": source.splits["train"].part(np.zeros(0, int))}
    return source._replace(splits=parts) if "test" in parts else None


def _student(config: DistillationConfig, classes: int) -> str:
    """Returns the largest that fits, and that can be had."""
    for name, (megabytes, features) in _STUDENTS.items():
        if megabytes + 4e-6 * features * (classes + 32) <= (config.max_mb or np.inf):
            try:
                if name.startswith(catalog.HUB_PREFIX):
                    hub.read_config(name)
                return name
            except hub.Unavailable as error:
                log.warning(f"The student starts from scratch. {error}")
    raise UsageError(f"No student for {classes:,} classes fits in `max_mb={config.max_mb:g}`.")
