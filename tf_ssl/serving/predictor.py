"""A fitted model, with all that is needed to use it."""

import dataclasses
import functools
import html
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import showing
from tf_ssl.data import leaks, sources
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders import spectrogram
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source
from tf_ssl.data.sources import Decoded, Images
from tf_ssl.data.spec import InputSpec, ReadingSettings
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.evaluation.inference import Batched, ten_crop_logits
from tf_ssl.evaluation.logistic import Head
from tf_ssl.serving import answers, export, saved_model
from tf_ssl.serving.answers import Predictions
from tf_ssl.serving.metadata import Metadata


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
            answers.predict([self], sources.open_images(images, self.input), ten_crop, unsure_below)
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
        return answers.score([self], sources.open_source(str(data)), metric, group_by).result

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
        features = [
            self.outputs(images)["embedding"]
            for (images,) in answers.in_chunks([data], "Embedding")
        ]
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
        about = answers.metadata_of([self])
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
