"""Heads that sit on an encoder during training."""

import keras
from keras import layers

from tf_ssl.networks.blocks import batch_norm


def mlp(inputs: int, hidden: int, outputs: int, name: str) -> keras.Sequential:
    """Returns BYOL's projector or predictor: dense, batch norm, ReLU, dense without bias."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            layers.Dense(hidden, name="hidden"),
            batch_norm("norm"),
            layers.ReLU(name="relu"),
            layers.Dense(outputs, use_bias=False, name="output"),
        ],
        name=name,
    )
