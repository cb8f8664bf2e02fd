"""Writes SavedModels that take pixels of any size, or encoded files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_ssl.data.decoders import in_graph

Outputs = dict[str, tf.Tensor]
IMAGES = tf.TensorSpec((None, None, None, 3), tf.uint8, "images")
FILES = tf.TensorSpec((None,), tf.string, "encoded")


def write(model: Any, path: Path) -> None:
    """`model` is a `Predictor`."""
    spec, class_names, signature = model.input, model.class_names, model.signature

    @tf.function(input_signature=[signature], autograph=False)  # traced once, for all endpoints
    def outputs(pixels: tf.Tensor) -> Outputs:
        found = {name: each for name, each in model.serve(pixels).items() if name != "logits"}
        found = {k: tf.cast(v, tf.float32) if v.dtype.is_floating else v for k, v in found.items()}
        if class_names:
            found["label"] = named(tf.argmax(found["probabilities"], axis=1), class_names)
        return found

    def serving_default(images: tf.Tensor) -> Outputs:
        return outputs(images if spec.is_sound else in_graph.framed(images, spec))

    def from_bytes(encoded: tf.Tensor) -> Outputs:
        def read(file: tf.Tensor) -> tf.Tensor:
            return in_graph.framed(in_graph.decode(file, spec)[None], spec)[0]

        return outputs(tf.map_fn(read, encoded, fn_output_signature=tf.TensorSpec(spec.shape)))

    def serve(pixels: tf.Tensor) -> tf.Tensor:
        """What Keras's own export offers, and its TFSMLayer looks for."""
        return outputs(pixels)["probabilities" if class_names else "embedding"]

    endpoints: list[Any] = [(serving_default, IMAGES), (from_bytes, FILES)]
    if spec.like():
        bands = tf.TensorSpec((None, None, None, spec.file_channels), tf.float32, "images")
        endpoints = [(serving_default, signature if spec.is_sound else bands)]
    save(model.network, [*endpoints, (serve, signature)], path)


def named(classes: tf.Tensor, class_names: Sequence[str]) -> tf.Tensor:
    # A folder's name need not be valid UTF-8.
    return tf.gather([name.encode(errors="surrogateescape") for name in class_names], classes)


def save(model: keras.Model, endpoints: list[tuple[Any, tf.TensorSpec]], path: Path) -> None:
    """Each endpoint is a function, by its own name, and its one argument."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    for function, argument in endpoints:
        traced = tf.function(function, input_signature=[argument], autograph=False)
        archive.add_endpoint(function.__name__, traced, [argument])
    archive.write_out(str(path), verbose=False)
