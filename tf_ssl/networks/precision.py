"""Mixed precision for the length of training, so that what is saved stays float32."""

import contextlib
from collections.abc import Iterator

import keras

from tf_ssl.augment.layer import Augmentation
from tf_ssl.core.keras_compat import all_layers


@contextlib.contextmanager
def computing_in(precision: str, model: keras.Model) -> Iterator[None]:
    """Has `model` compute in `precision` for a while. Its weights stay float32 throughout."""
    exact = (keras.layers.InputLayer, keras.layers.Rescaling, keras.layers.Normalization)
    layers = [
        layer
        for layer in all_layers(model)
        if not isinstance(layer, (*exact, Augmentation, keras.Model))
    ]
    policies = [layer.dtype_policy for layer in layers]
    try:
        for layer in layers:
            layer.dtype_policy = precision
        yield
    finally:
        for layer, policy in zip(layers, policies, strict=True):
            layer.dtype_policy = policy
