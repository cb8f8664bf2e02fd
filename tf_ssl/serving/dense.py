"""A fitted model for masks, boxes or depth, on images of any size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import progress_bar
from tf_ssl.data import sources
from tf_ssl.data.decoders import decoding, in_graph
from tf_ssl.data.listing import Source
from tf_ssl.data.sources import Decoded, Images
from tf_ssl.data.spec import InputSpec, ReadingSettings
from tf_ssl.serving import export, metadata, saved_model
from tf_ssl.training.processor import pad_lone_image

Answer = dict[str, np.ndarray]
_MAIN_OUTPUTS = {"segmentation": "mask", "detection": "scores", "depth": "depth"}


@dataclasses.dataclass(eq=False, repr=False)
class DensePredictor:
    """What `tf_ssl.load` returns for a transfer. Its arguments are as those of `Predictor`."""

    build: Callable[[], Any]
    input: InputSpec
    task: str
    class_names: list[str]
    depth_scale: float  # the value of one metre in a 16-bit file
    reading: ReadingSettings = dataclasses.field(default_factory=ReadingSettings)
    verdict: str = ""
    metadata = None

    def predict(self, images: Images) -> list[Answer]:
        """Returns the outputs of the SavedModel for each image, at its own size, and its `path`."""
        data = self.read(sources.open_images(images))
        pairs = zip(data.paths, self.answers(data), strict=True)
        return [answer | {"path": np.array(path)} for path, answer in pairs]

    def export(self, path: str | Path, format: str | None = None, overwrite: bool = False) -> str:
        """Writes a SavedModel, and returns how it was checked."""
        if metadata.format_of(path, format) != "saved_model":
            raise UsageError(f"A {self.task} model ships as a SavedModel. Leave out `format`.")
        return export.export(self, path, format, False, None, overwrite)

    def __repr__(self) -> str:
        return f"DensePredictor: a {self.task} model\n{self.verdict}".strip()

    @functools.cached_property
    def model(self) -> Any:
        return self.build()

    @property
    def main_output(self) -> str:
        return _MAIN_OUTPUTS[self.task]

    def read(self, source: Source) -> Decoded:
        return sources.read(source, self.input, self.reading.replace(cache_gb=0))

    def answers(self, data: Decoded) -> Iterator[Answer]:
        places = [(each.store, row) for each in data.splits.values() for row in each.rows.tolist()]
        for store, row in progress_bar(places, desc="Predicting"):
            yield self._answer(decoding.read_whole(store.split.fetch(row), None, store.spec))

    def about(self) -> dict[str, Any]:
        return {"task": self.task, "class_names": self.class_names}

    def reference(self, pixels: np.ndarray) -> np.ndarray:
        return np.array([self._answer(image)[self.main_output] for image in pixels])

    def write_saved_model(self, path: Path) -> Callable[[np.ndarray], np.ndarray]:
        model = self.model

        def serving_default(images: tf.Tensor) -> saved_model.Outputs:
            answers = _answers(model, images)
            if "classes" in answers:
                answers["labels"] = saved_model.named(answers["classes"], model.class_names)
            return answers

        def from_bytes(encoded: tf.Tensor) -> saved_model.Outputs:
            """The files of one call have one size."""
            decode, one = functools.partial(in_graph.decode, spec=self.input), (None, None, 3)
            images = tf.map_fn(decode, encoded, fn_output_signature=tf.TensorSpec(one, tf.uint8))
            return serving_default(images)

        endpoints = [(serving_default, saved_model.IMAGES), (from_bytes, saved_model.FILES)]
        saved_model.save(model, endpoints, path)
        loaded = tf.saved_model.load(str(path))
        return lambda pixels: loaded.serving_default(pixels)[self.main_output].numpy()

    @functools.cached_property
    def _answer(self) -> Callable[[np.ndarray], Answer]:
        return predict_function(self.model)


def predict_function(model: Any) -> Callable[[np.ndarray], Answer]:
    """Returns a function of one uint8 image. It follows the weights, and keeps the precision."""
    traced = tf.function(lambda images: _answers(model, images), autograph=False)
    answers = traced.get_concrete_function(saved_model.IMAGES)
    return lambda pixels: {k: v[0] for k, v in pad_lone_image(answers, pixels[None]).items()}


def _answers(model: Any, images: tf.Tensor) -> saved_model.Outputs:
    size = tf.shape(images)[1], tf.shape(images)[2]
    return model.answer(in_graph.whole(images, model.image_size), size)
