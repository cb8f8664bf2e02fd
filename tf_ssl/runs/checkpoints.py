"""Keeps the last good state of a run on disk."""

import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class Checkpoints(keras.callbacks.Callback):
    """Saves weights, target and optimizer at the start and then by time, but only while finite."""

    def __init__(self, folder: Path, seconds: float) -> None:
        super().__init__()
        self._folder, self._seconds = folder, seconds

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        self._variables = [*self.model.variables, *optimizer.variables]
        self._checkpoint = tf.train.Checkpoint(
            model=[variable.value for variable in self.model.variables],
            optimizer=[variable.value for variable in optimizer.variables],
        )
        self._manager = tf.train.CheckpointManager(
            self._checkpoint, str(self._folder), max_to_keep=2
        )
        self._saved_at = time.monotonic()
        self.save()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if time.monotonic() - self._saved_at >= self._seconds and np.isfinite(logs["loss"]):
            self.save()

    def save(self) -> bool:
        """Saves the current state if it is finite, and says whether it was."""
        if not all(np.isfinite(variable.numpy()).all() for variable in self._variables):
            return False
        self._manager.save(checkpoint_number=int(self.model.step.numpy()))
        self._saved_at = time.monotonic()
        return True

    def restore(self) -> None:
        self._checkpoint.restore(self._manager.latest_checkpoint).assert_consumed()
