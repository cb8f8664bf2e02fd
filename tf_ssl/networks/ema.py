"""The target network: an exponential moving average (EMA) of another's weights."""

import weakref
from typing import Any

import keras
from keras import KerasTensor as Tensor


class Shadow(keras.Layer):
    """Runs the given layers, one after another, with weights of its own.

    Unlike a clone it needs no `get_config`, so any model can have one. Its weights start as copies
    and are not trainable, yet its batch norm trains as the original's does; on a clone,
    `trainable=False` would switch batch norm to its moving statistics. Saved models
    hold its weights under the name of this class.
    """

    def __init__(self, *layers: keras.Layer, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        # Weak references keep Keras from counting and saving the originals as part of this layer.
        self._originals = [weakref.ref(layer) for layer in layers]
        self.copies = [
            self.add_weight(
                shape=weight.shape,
                dtype=weight.dtype,
                initializer="zeros",
                trainable=False,
                autocast=False,
                name=f"{index}_{weight.name}",
            )
            for index, weight in enumerate(self._original_weights())
        ]
        self.built = True
        self.reset()

    def pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Returns (original, copy) for every weight."""
        return list(zip(self._original_weights(), self.copies, strict=True))

    def reset(self) -> None:
        """Sets every copy to its original."""
        for original, copy in self.pairs():
            copy.assign(original)

    def update(self, share: Tensor) -> None:
        """Moves the copies of trainable weights a `share` of the way to their originals."""
        for original, copy in self.pairs():
            if original.trainable:
                copy.assign_add(keras.ops.cast(share, copy.dtype) * (original - copy))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        pairs = self.pairs()
        with keras.StatelessScope(pairs, initialize_variables=False) as scope:
            before = [scope.get_current_value(original) for original, _ in pairs]
            for layer in self._layers_in_order():
                x = layer(x, training=training)
        for (original, copy), old_value in zip(pairs, before, strict=True):
            if (value := scope.get_current_value(original)) is not old_value:
                copy.assign(value)  # moving statistics
        return x

    def _layers_in_order(self) -> list[Any]:
        return [reference() for reference in self._originals]

    def _original_weights(self) -> list[keras.Variable]:
        return [weight for layer in self._layers_in_order() for weight in layer.weights]
