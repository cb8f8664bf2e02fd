"""Writes SavedModels that take pixels of any size, or encoded files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ssl.data import in_graph
from tf_ssl.data.settings import PixelRule

Outputs = dict[str, tf.Tensor]
IMAGES = tf.TensorSpec((None, None, None, 3), tf.uint8, "images")
FILES = tf.TensorSpec((None,), tf.string, "encoded")


class InputRule(NamedTuple):
    """What a run did to its images, beyond bringing them to the model's size."""

    centre_crop: float = 1.0
    pixels: PixelRule = PixelRule()
    decoded_side: int | None = None  # that files were first brought to


def export_encoder(encoder: keras.Model, path: Path | str, rule: InputRule) -> None:
    _write(encoder, lambda pixels: {"embedding": encoder(pixels)}, "embedding", path, rule)


def export_classifier(
    model: keras.Model, class_names: Sequence[str], path: Path | str, rule: InputRule
) -> None:
    """`model` maps pixels to (features, probabilities)."""

    def outputs(pixels: tf.Tensor) -> Outputs:
        features, probabilities = (tf.cast(each, tf.float32) for each in model(pixels))
        label = named(tf.argmax(probabilities, axis=1), class_names)
        return {"embedding": features, "probabilities": probabilities, "label": label}

    _write(model, outputs, "probabilities", path, rule)


def named(classes: tf.Tensor, class_names: Sequence[str]) -> tf.Tensor:
    # A folder's name need not be valid UTF-8.
    return tf.gather([name.encode(errors="surrogateescape") for name in class_names], classes)


def save(model: keras.Model, endpoints: list[tuple[Any, tf.TensorSpec]], path: Path | str) -> None:
    """Each endpoint is a function, by its own name, and its one argument."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    for function, argument in endpoints:
        traced = tf.function(function, input_signature=[argument], autograph=False)
        archive.add_endpoint(function.__name__, traced, [argument])
    archive.write_out(str(path), verbose=False)


def _write(
    model: keras.Model,
    outputs: Callable[[tf.Tensor], Outputs],
    main_output: str,
    path: Path | str,
    rule: InputRule,
) -> None:
    shape = tuple(model.input_shape[1:])

    def fitted(images: tf.Tensor) -> tf.Tensor:
        pixels = in_graph.centre(images, shape[:2], rule.centre_crop)
        return pixels if shape[2] == 3 else tf.image.rgb_to_grayscale(pixels)

    def serving_default(images: tf.Tensor) -> Outputs:
        return outputs(fitted(images))

    def from_bytes(encoded: tf.Tensor) -> Outputs:
        def read(file: tf.Tensor) -> tf.Tensor:
            image = in_graph.decode(file, rule.pixels)[None]
            if rule.decoded_side:  # a pretrained network notices the last level
                image = in_graph.as_decoded(image, rule.decoded_side)
            return fitted(image)[0]

        return outputs(tf.map_fn(read, encoded, fn_output_signature=tf.TensorSpec(shape)))

    def serve(pixels: tf.Tensor) -> tf.Tensor:
        """What Keras's own export offers, and its TFSMLayer looks for."""
        return outputs(pixels)[main_output]

    pixels = tf.TensorSpec((None, *shape), tf.float32, "pixels")
    save(model, [(serving_default, IMAGES), (from_bytes, FILES), (serve, pixels)], path)
