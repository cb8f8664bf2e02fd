"""Writes the files that users ship."""

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from tf_ssl.data import in_graph

Outputs = dict[str, tf.Tensor]


def save_encoder(encoder: keras.Model, image_size: int, run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    path = run_dir / "encoder.keras"
    at_size(encoder, image_size).save(path)
    # Exporting the file's copy leaves the training devices out of the SavedModel.
    saved = keras.saving.load_model(path, compile=False)
    write_saved_model(
        saved, lambda x: {"embedding": saved(x, training=False)}, run_dir / "saved_model"
    )


def at_size(encoder: keras.Model, image_size: int) -> keras.Model:
    shape = (image_size, image_size, 3)
    if encoder.input_shape[1:] == shape:
        return encoder
    pixels = keras.Input(shape, name="pixels")
    return keras.Model(pixels, encoder(pixels), name=f"{encoder.name}_at_{image_size}")


def write_saved_model(
    model: keras.Model, outputs: Callable[[tf.Tensor], Outputs], path: Path
) -> None:
    """Serves `outputs`, a function of `model`, for pixels of any size and for encoded files."""
    side = model.input_shape[1]

    def serving_default(images: tf.Tensor) -> Outputs:
        return outputs(in_graph.centre_square(images, side))

    def from_bytes(encoded: tf.Tensor) -> Outputs:
        def square(file: tf.Tensor) -> tf.Tensor:
            return in_graph.centre_square(in_graph.decode(file)[None], side)[0]

        return outputs(
            tf.map_fn(square, encoded, fn_output_signature=tf.TensorSpec((side, side, 3)))
        )

    archive = keras.export.ExportArchive()
    archive.track(model)
    for function, argument in (
        (serving_default, tf.TensorSpec((None, None, None, 3), tf.uint8, "images")),
        (from_bytes, tf.TensorSpec((None,), tf.string, "encoded")),
    ):
        traced = tf.function(function, input_signature=[argument], autograph=False)
        archive.add_endpoint(function.__name__, traced, [argument])
    archive.write_out(str(path), verbose=False)
