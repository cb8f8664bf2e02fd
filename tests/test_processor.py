import numpy as np
import pytest
import tensorflow as tf
from helpers import pixels

from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation.inference import Batched
from tf_ssl.serving.dense import predict_function
from tf_ssl.training import processor

IMAGES = pixels(33, 96)


@pytest.fixture(params=[({"avx2"}, 2), ({"avx2", "avx512f"}, 1)], ids=["avx2", "avx512"])
def smallest_batch(request, monkeypatch):
    instructions, smallest = request.param
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    monkeypatch.setattr(processor, "_instructions", lambda: instructions)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    return smallest


class Probe:
    """Answers with each image's mean, and with the size of the batch that it came in."""

    image_size = 96

    def __call__(self, images, training=False):
        means = tf.reduce_mean(tf.cast(images, tf.float32), axis=(1, 2, 3))
        return {"mean": means, "batch": tf.fill(tf.shape(means), tf.shape(means)[0])}

    def answer(self, images, size):
        return self(images, training=False)


@pytest.mark.parametrize("count", [1, 33])
def test_a_last_lone_image_gets_company_where_it_would_be_slow(smallest_batch, count):
    found = Batched(Probe(), InputSpec(image_size=96))(IMAGES[:count])
    assert found["batch"][-1] == smallest_batch
    np.testing.assert_allclose(found["mean"], IMAGES[:count].mean(axis=(1, 2, 3)), rtol=1e-4)


def test_so_does_the_image_of_a_dense_task(smallest_batch):
    found = predict_function(Probe())(IMAGES[0])
    assert found["batch"] == smallest_batch
    assert found["mean"] == pytest.approx(IMAGES[0].mean(), rel=1e-4)
