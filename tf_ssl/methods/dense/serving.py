"""Applies a dense model to images of any size: for scores, predictions and the SavedModel alike."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_ssl.data import in_graph
from tf_ssl.data.settings import PixelRule
from tf_ssl.methods import serving
from tf_ssl.methods.dense.task import Task
from tf_ssl.methods.processor import never_alone


def answerer(model: Task) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Returns a function of one uint8 image. It follows the weights, and keeps the precision."""
    traced = tf.function(lambda images: _answers(model, images), autograph=False)
    answers = traced.get_concrete_function(serving.IMAGES)

    def answer(pixels: np.ndarray) -> dict[str, np.ndarray]:
        return {name: each[0] for name, each in never_alone(answers, pixels[None]).items()}

    return answer


def export(model: Task, path: Path, rule: PixelRule) -> None:
    def serving_default(images: tf.Tensor) -> serving.Outputs:
        answers = _answers(model, images)
        if "classes" in answers:
            answers["labels"] = serving.named(answers["classes"], model.class_names)
        return answers

    def from_bytes(encoded: tf.Tensor) -> serving.Outputs:
        """The files of one call have one size."""
        one = tf.TensorSpec((None, None, 3), tf.uint8)
        return serving_default(
            tf.map_fn(lambda file: in_graph.decode(file, rule), encoded, fn_output_signature=one)
        )

    serving.save(model, [(serving_default, serving.IMAGES), (from_bytes, serving.FILES)], path)


def _answers(model: Task, images: tf.Tensor) -> serving.Outputs:
    size = tf.shape(images)[1], tf.shape(images)[2]
    return model.answer(in_graph.whole(images, model.image_size), size)
