"""A fitted model, with all that is needed to use it."""

import dataclasses
import functools
import html
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import progress_bar, report_left_out, showing
from tf_ssl.data import leaks, sources
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders import spectrogram
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source
from tf_ssl.data.sources import Decoded, Images
from tf_ssl.data.spec import InputSpec, ReadingSettings
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.evaluation.inference import Batched, ten_crop_logits
from tf_ssl.evaluation.logistic import Head
from tf_ssl.serving import export, saved_model
from tf_ssl.serving.metadata import Metadata

_CHUNK = 1024  # bounds the memory for probabilities when there are many classes


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What `Predictor.predict` returns, in the order of the images.

    Args:
        paths: Each image's file, or its number if it was given in memory.
        labels: Each image's class name. A multi-label model gives a list of the likely ones.
        probabilities: Calibrated, [images, classes].
        unsure: True for the images that deserve a second look.
        unfamiliar: True for those that are unlike all that the model has seen. They are unsure too.
        class_names: The classes, in the order of `probabilities`.

    >>> answers = tf_ssl.load(run_dir).predict("new")
    >>> dict(zip(answers.paths, answers.labels))
    {'new/a.png': 'dark', 'new/b.png': 'light'}
    """

    paths: list[str]
    labels: list[Any]
    probabilities: np.ndarray
    unsure: np.ndarray
    unfamiliar: np.ndarray
    class_names: list[str]

    def __len__(self) -> int:
        return len(self.paths)


@dataclasses.dataclass(eq=False, repr=False)
class Predictor:
    """A fitted model. `tf_ssl.fit` and `tf_ssl.load` return one.

    Args:
        build: Returns a Keras model from pixels to `embedding`, and for a classifier also to
            `logits` and `probabilities`. It is called when the model is first used.
        input: What the model takes.
        metadata: The classes and the calibration, if the model is a classifier.
        trained_on: The images that no score may rest on.
        encoder: The run's encoder, if that is what `embed` should use.
        reading: The cache of decoded images, and any ranges that go before those of `input`.
        verdict: What the run found, which a notebook displays.

    >>> model = tf_ssl.load(run_dir)
    >>> answers = model.predict(["new/a.png", "new/b.png"])
    >>> answers.labels, answers.probabilities.shape
    (['dark', 'light'], (2, 2))
    >>> model.embed("new").shape
    (2, 8)
    """

    build: Callable[[], keras.Model]
    input: InputSpec
    metadata: Metadata | None = None
    trained_on: TrainedOn = leaks.NOTHING
    encoder: "Predictor | None" = None
    reading: ReadingSettings = dataclasses.field(default_factory=ReadingSettings)
    verdict: str = ""

    def __post_init__(self) -> None:
        self.familiar: Familiar | None = None
        # For a frozen encoder: the width and key of its cached features, and any head on them.
        self.cached_as: tuple[int, str] | None = None
        self.head: Head | None = None
        self.distiller: Callable[..., Predictor] | None = None  # if it is a run's

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the probabilities. An encoder has none."""
        return self.metadata.class_names if self.metadata else []

    @functools.cached_property
    def keras_model(self) -> keras.Model:
        """A model of stock Keras layers from pixels 0-255 to probabilities, or to embeddings."""
        return one_output(self.network, self.main_output)

    @showing()
    def predict(
        self, images: Images, *, ten_crop: bool = False, unsure_below: float | None = None
    ) -> Predictions:
        """Classifies images.

        Args:
            images: A folder, zip archive, table or file; a list of paths, PIL images or arrays; or
                a uint8 array [N, H, W, 3]. A folder's unreadable files are skipped and logged.
            ten_crop: Average over the corners, the centre and their mirror images.
            unsure_below: The probability below which an answer is unsure. The default was set on
                validation images.

        Returns:
            The labels, probabilities and marks of doubt, with the paths that they belong to.
        """
        parts = list(
            predict([self], sources.open_images(images, self.input), ten_crop, unsure_below)
        )
        return Predictions(
            [path for part in parts for path in part.paths],
            [label for part in parts for label in part.labels],
            np.concatenate([part.probabilities for part in parts]),
            np.concatenate([part.unsure for part in parts]),
            np.concatenate([part.unfamiliar for part in parts]),
            self.class_names,
        )

    @showing()
    def embed(self, images: Images) -> np.ndarray:
        """Returns the encoder's features, [N, D], of any `images` that `predict` takes."""
        return self.embedded(sources.open_images(images, self.input)).features

    @showing()
    def evaluate(
        self, data: str | Path, *, metric: str | None = None, group_by: str | None = None
    ) -> dict[str, Any]:
        """Scores the classifier, without the copies and groups of its training images.

        Args:
            data: Labelled images. If they have splits, `test` is scored, or else `val`.
            metric: "top1", "top5", "mean_per_class" or "map". The default is the first that fits.
            group_by: Which images belong together. The default is the rule of the run.

        Returns:
            `score`, its `metric` and 95% `interval`, the number of `images`, the other metrics,
            and each class's recall in `classes`. Scores are fractions.
        """
        return score([self], sources.open_source(str(data)), metric, group_by).result

    def export(
        self,
        path: str | Path,
        format: str | None = None,
        *,
        int8: bool = False,
        data: str | Path | None = None,
        overwrite: bool = False,
    ) -> str:
        """Writes a file to ship, and keeps it only if its own runtime gives the same answers.

        Args:
            path: Where it goes.
            format: "onnx", "litert" or "saved_model". By default, `.onnx` and `.tflite` stand for
                the first two, and any other name for a SavedModel.
            int8: Quantise a LiteRT model.
            data: Images to check it on, and to fit int8's ranges to. By default, the model's own.
            overwrite: Replace a file that was edited, or that tf_ssl did not write.

        Returns:
            How the file was checked, in words.
        """
        return export.export(self, path, format, int8, data, overwrite)

    @showing()
    def distill(
        self, minutes: float | None = None, run_dir: str | Path | None = None, **settings: Any
    ) -> "Predictor":
        """Trains a small network to imitate this one, on the images of its run.

        Args:
            minutes: The time for all of it. The default is 10.
            run_dir: Where the student's run goes. By default, under runs/.
            **settings: Any other flag of `tf_ssl.distill`, such as `max_mb` or `data`.

        Returns:
            The student.
        """
        if not self.distiller:
            raise UsageError("Only a run's own classifier or encoder can be distilled.")
        return self.distiller(**settings, minutes=minutes, run_dir=run_dir)

    def __repr__(self) -> str:
        what = self.metadata.description if self.metadata else "an encoder"
        classes = f", {len(self.class_names):,} classes" * bool(self.class_names)
        heading = f"Predictor: {what}{classes}, {self.input.width} x {self.input.height} pixels"
        return f"{heading}\n{self.verdict}".strip()

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'

    # What follows serves the commands and the exports.

    @functools.cached_property
    def network(self) -> keras.Model:
        network = self.build()
        if not self.metadata:
            return network
        marks = self.is_unfamiliar(network.output["embedding"])
        return keras.Model(network.input, network.output | {"unfamiliar": marks}, name=network.name)

    def is_unfamiliar(self, features: Any) -> Any:
        """Without a record of what is familiar, nothing is marked."""
        return (
            self.familiar.is_unfamiliar(features) if self.familiar else ops.abs(features[:, 0]) < 0
        )

    @property
    def main_output(self) -> str:
        return "probabilities" if self.metadata else "embedding"

    def about(self) -> dict[str, Any]:
        """Returns what an export's `tf_ssl.json` says."""
        about = {"input": self.input.described(), "output": self.main_output}
        names = ("description", "class_names", "is_multi_label", "unsure_below")
        return about | {name: getattr(self.metadata, name) for name in names if self.metadata}

    @property
    def signature(self) -> tf.TensorSpec:
        """What an export takes."""
        if self.input.is_sound:
            return tf.TensorSpec((None, None), tf.float32, "waveform")
        return tf.TensorSpec((None, *self.input.shape), tf.float32, "pixels")

    def serve(self, inputs: Any) -> dict[str, Any]:
        """Returns the network's outputs for what an export takes."""
        if not (spec := self.input).is_sound:
            return self.network(inputs, training=False)
        windows = spectrogram.windows(spectrogram.log_mel(inputs, spec), spec.width)
        found = self.network(tf.reshape(windows, (-1, *spec.shape)), training=False)
        means = {
            name: tf.reduce_mean(
                tf.reshape(each, (-1, tf.shape(windows)[1], each.shape[1])), axis=1
            )
            for name, each in found.items()
            if name in ("embedding", "logits")
        }
        if self.metadata:
            activation = tf.sigmoid if self.metadata.is_multi_label else tf.nn.softmax
            means["probabilities"] = activation(means["logits"])
            means["unfamiliar"] = self.is_unfamiliar(means["embedding"])
        return means

    def reference(self, inputs: np.ndarray) -> np.ndarray:
        """Returns what an export must give."""
        return np.asarray(self.serve(inputs.astype(np.float32))[self.main_output])

    def write_saved_model(self, path: Path) -> Callable[[np.ndarray], np.ndarray]:
        """Returns the written model's own form of `reference`."""
        saved_model.write(self, path)
        loaded = tf.saved_model.load(str(path))
        return lambda pixels: loaded.serve(pixels.astype(np.float32)).numpy()

    def embedded(self, source: Source) -> "Embedded":
        if self.encoder:
            self.encoder.reading = self.reading
            return self.encoder.embedded(source)
        data = sources.read(source, self.input, self.reading)
        features = [self.outputs(images)["embedding"] for (images,) in _chunks([data], "Embedding")]
        return Embedded(data, data.paths, np.concatenate(features))

    def outputs(self, images: Dataset | np.ndarray) -> dict[str, np.ndarray]:
        """Returns `embedding`, and for a classifier the calibrated `logits`."""
        if not (self.cached_as and isinstance(images, Dataset)):
            return self.batched(images)
        found = {"embedding": self._cached(images)}
        if self.head and self.metadata:
            found["logits"] = self.head(found["embedding"]) / self.metadata.temperature
        return found

    @functools.cached_property
    def batched(self) -> Batched:
        network, names = self.network, ("embedding", "logits")[: 1 + bool(self.metadata)]
        return Batched(
            lambda pixels: {k: v for k, v in network(pixels).items() if k in names}, self.input
        )

    @functools.cached_property
    def _cached(self) -> FeatureCache:
        width, key = self.cached_as or (0, "")
        return FeatureCache(lambda x: self.batched(x)["embedding"], width, key, self.reading)

    @functools.cached_property
    def ten_crop_logits(self) -> Batched:
        about = _metadata_of([self])
        if about.is_multi_label or self.input.is_sound:
            raise UsageError("`ten_crop` needs images with one label each. Leave it out.")
        spec, pad, network = self.input.replace(centre_crop=1.0), about.padding, self.network

        def of_crops(pixels: Any) -> Any:
            padded = ops.pad(pixels, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
            return ten_crop_logits(lambda x: network(x)["logits"], padded, spec.shape[:2])

        # The crops come from a padded image if training's did, and otherwise from a larger one.
        return Batched(of_crops, spec, scale=1 if pad else 256 / 224)


def one_output(network: keras.Model, name: str) -> keras.Model:
    return keras.Model(network.input, network.output[name], name=network.name)


class Embedded(NamedTuple):
    data: Decoded
    paths: list[str]
    features: np.ndarray


class Scored(NamedTuple):
    result: dict[str, Any]
    data: Decoded
    images: Dataset
    targets: np.ndarray
    probabilities: np.ndarray


def predict(
    ensemble: Sequence[Predictor], source: Source, ten_crop: bool, unsure_below: float | None
) -> Iterator[Predictions]:
    """Classifies all of `source`, some images at a time."""
    about = _metadata_of(ensemble)
    threshold = usual_threshold(ensemble) if unsure_below is None else unsure_below
    names = np.array(about.class_names, object)
    for images, probabilities, unfamiliar in _answers(ensemble, _read(ensemble, source), ten_crop):
        labels = names[probabilities.argmax(axis=1)].tolist()
        if about.is_multi_label:
            rows = zip(probabilities, labels, strict=True)
            labels = [names[row >= 0.5].tolist() or [best] for row, best in rows]
        unsure, paths = unfamiliar | (probabilities.max(axis=1) < threshold), list(images.paths)
        yield Predictions(paths, labels, probabilities, unsure, unfamiliar, about.class_names)


def usual_threshold(ensemble: Sequence[Predictor]) -> float:
    return statistics.mean(_metadata_of([each]).unsure_below for each in ensemble)


def score(
    ensemble: Sequence[Predictor],
    source: Source,
    metric: str | None = None,
    group_by: str | None = None,
    ten_crop: bool = False,
) -> Scored:
    """Scores classifiers on the first of test, val and train that has labels."""
    about = _metadata_of(ensemble)
    labelled = [name for name, split in source.splits.items() if any(split.class_names)]
    name = next((each for each in ("test", "val") if each in labelled), "train")
    source = source._replace(splits={each: source.splits[each] for each in ("train", name)})
    decoded = _read(ensemble, sources.spelled_like(source, about.class_names))
    images = decoded[0].splits[name]
    targets, unknown = sources.label_matrix(images, about.class_names)
    if not about.is_multi_label and targets.sum(axis=1).max(initial=0) > 1:
        raise UsageError(
            f"{source.name} has several labels an image, and the classifier gives one."
        )
    if not (labeled := targets.any(axis=1)).any():
        raise UsageError(f"{source.name} has no image of any of the classifier's classes.")

    classes = [*about.class_names, *decoded[0].class_names, *unknown]
    found = [
        leaks.in_split(data.splits, name, each.trained_on, classes, group_by)
        for each, data in zip(ensemble, decoded, strict=True)
    ]
    is_copy, is_related = np.any(found, axis=0) & labeled
    if not (kept := labeled & ~is_copy & ~is_related).any():
        advice = ", or `group_by=none` if they are no groups" if is_related.any() else ""
        raise UsageError(
            f"The run was trained on every image in {source.name}, or on a copy or the group of "
            f"it. Give other images{advice}."
        )
    report_left_out(copies := int(is_copy.sum()), related := int(is_related.sum()), unknown)
    targets = targets[kept] if about.is_multi_label else targets[kept].argmax(axis=1)
    unseen = [each._replace(splits={name: each.splits[name][kept]}) for each in decoded]
    probabilities = np.concatenate([each for _, each, _ in _answers(ensemble, unseen, ten_crop)])
    result = metrics.summary(
        metrics.chosen(metric, targets), probabilities, targets, about.class_names
    )
    result |= {"copies_of_training_images": copies, "in_groups_of_training_images": related}
    result |= {"ten_crop": ten_crop, "unknown_classes": unknown}
    return Scored(result, decoded[0], images[kept], targets, probabilities)


def _metadata_of(ensemble: Sequence[Predictor]) -> Metadata:
    if not ensemble[0].metadata:
        raise UsageError(
            "This model is an encoder without classes. Use its embeddings, or load it with a few "
            "examples of each class as `support`."
        )
    if any(each.class_names != ensemble[0].class_names for each in ensemble):
        raise UsageError("The runs have different classes, so they are no ensemble.")
    return ensemble[0].metadata


def _read(ensemble: Sequence[Predictor], source: Source) -> list[Decoded]:
    decoded = [
        sources.read(source, each.input, each.reading, is_quiet=each is not ensemble[0])
        for each in ensemble
    ]
    if any(each.skipped != decoded[0].skipped for each in decoded):
        raise UsageError("The runs take images on different scales, so they are no ensemble.")
    return decoded


def _answers(
    ensemble: Sequence[Predictor], decoded: Sequence[Decoded], ten_crop: bool
) -> Iterator[tuple[Dataset, np.ndarray, np.ndarray]]:
    """Yields images, probabilities and unfamiliar marks. An ensemble averages calibrated logits."""
    about = _metadata_of(ensemble)
    for views in _chunks(decoded, "Predicting"):
        logits, marks = [], []
        for model, images in zip(ensemble, views, strict=True):
            found = model.outputs(images)
            logits.append(model.ten_crop_logits(images) if ten_crop else found["logits"])
            marks.append(np.asarray(model.is_unfamiliar(found["embedding"])))
        probabilities = calibration.probabilities(np.mean(logits, axis=0), about.is_multi_label)
        yield views[0], probabilities, np.any(marks, axis=0)


def _chunks(decoded: Sequence[Decoded], activity: str) -> Iterator[list[Dataset]]:
    chunks = [
        [each.splits[name][start : start + _CHUNK] for each in decoded]
        for name, images in decoded[0].splits.items()
        for start in range(0, len(images), _CHUNK)
    ]
    yield from progress_bar(chunks, desc=activity)
