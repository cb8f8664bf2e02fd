"""Keeps the weights that scored best on validation images."""

import keras
import numpy as np


class Best:
    """The start must be beaten; after that, a tie goes to the later. If off, the last is best."""

    checkpoint_key, remembered = "Best", ("_score", "step", "_weights")

    def __init__(self, model: keras.Model, is_on: bool) -> None:
        self._model, self._is_on = model, is_on
        self._score, self.step, self._weights = -np.inf, 0, list[np.ndarray]()

    def note(self, score: float, step: int) -> None:
        if not self._is_on:
            self.step = step
        elif score > self._score or (score == self._score and self.step):
            self._score, self.step, self._weights = score, step, self._model.get_weights()

    def restore(self) -> bool:
        """Puts the best weights back, and says whether there were any."""
        if self._weights:
            self._model.set_weights(self._weights)
        return bool(self._weights)
