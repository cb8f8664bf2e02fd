"""Checkpoints: all that the next step depends on, saved by the clock and before dying.

They are NumPy archives named by their step, so loading one runs no code.
"""

import contextlib
import math
import signal
import threading
import time
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.training import workers

FORMAT_VERSION = 1

Arrays = Mapping[str, np.ndarray]

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REMEMBERED_BY_KERAS_CALLBACKS = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
}


def key_of(companion: Any) -> str:
    """Returns the name that its state is stored under: its own class's `checkpoint_key` or name."""
    return vars(type(companion)).get("checkpoint_key", type(companion).__name__)


class Checkpointing(keras.callbacks.Callback):
    """Saves weights, optimizer and metrics, but only while they are finite.

    It also saves the attributes that its companions list in `remembered`: numbers, strings, or
    lists of arrays. It belongs at the end of the list of callbacks, around a `fit` in `watching`.
    """

    def __init__(self, folder: Path | str, seconds: float, saves_start: bool = True) -> None:
        super().__init__()
        self._saves_start = saves_start
        self._files, self._seconds = CheckpointFiles(Path(folder).expanduser()), seconds
        self._handlers: dict[int, Any] = {}

    def open(self, model: Any, companions: Sequence[Any]) -> Arrays | None:
        """Returns the checkpoint that the model and companions were put back to, if any."""
        self.set_model(model)
        model.build_optimizer()
        self._companions, self._strategy = companions, model.distribute_strategy
        self._unsaved, self._signal, self._saved_at, self._step = False, 0, time.monotonic(), 0
        self._restored = self._files.newest()
        if self._restored:
            self.check(self._restored)
            self._restore(self._restored)
        if np.ptp(workers.from_each(self._strategy, int(model.step.numpy()))):
            raise UsageError(
                f"The workers found different checkpoints in {self._files.folder}. It must be on "
                "a file system that all of them share."
            )
        return self._restored

    def check(self, arrays: Arrays) -> None:
        """Refuses a checkpoint of something else, before anything is changed."""
        for name, variables in self._variables().items():
            if [v.shape for v in variables] != [a.shape for a in numbered(arrays, name)]:
                raise UsageError(
                    f"The checkpoint in {self._files.folder} is of another {name}. Build the same "
                    "one as before, or choose a new folder."
                )
        stored = {key.partition("/")[0] for key in arrays if "." in key}
        if unclaimed := stored - {key for key, _, _ in self._remembered()}:
            warnings.warn(
                f"The checkpoint in {self._files.folder} holds the state of callbacks that this "
                f"fit lacks, which is lost: {', '.join(sorted(unclaimed))}. To rename a callback's "
                "class, give it the old name as its `checkpoint_key`.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Puts off Ctrl-C and SIGTERM until the current step is done and saved."""
        if threading.current_thread() is threading.main_thread():
            self._handlers = {each: signal.signal(each, self._on_signal) for each in _SIGNALS}
        try:
            yield
        finally:
            self._release_signals()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._restored:
            self._restore_again()
        elif self._saves_start and not self._step:
            self.save()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._unsaved = True
        is_due = time.monotonic() - self._saved_at >= self._seconds and math.isfinite(logs["loss"])
        if self._is_within_an_update():
            return
        is_due, stop = workers.from_each(self._strategy, is_due, self._signal).max(axis=0)
        if is_due or stop:
            self.save()
        if stop:
            self._signal = int(stop)
            self._release_signals()

    def save(self) -> bool:
        """Saves the current state if it is finite, and says whether it was."""
        arrays = {
            f"{name}/{i}": variable.numpy()
            for name, variables in self._variables().items()
            for i, variable in enumerate(variables)
        }
        if not all(np.isfinite(a).all() for name, a in arrays.items() if "metrics" not in name):
            return False
        for key, owner, name in self._remembered():
            if isinstance(value := getattr(owner, name), list):
                arrays |= {f"{key}/{i}": each for i, each in enumerate(value)}
            elif value is not None:
                arrays[key] = np.asarray(value)
        self._step = max(self._step, int(self.model.step.numpy()))  # best weights set it back
        if workers.is_chief(self._strategy):
            self._files.write(self._step, arrays)
        self._unsaved, self._saved_at = False, time.monotonic()
        if self._signal and workers.count(self._strategy) == 1:  # it came while saving
            self._release_signals()
        return True

    def roll_back(self) -> None:
        """Puts the variables back to the newest checkpoint."""
        self._assign(self._files.newest() or {})

    def _is_within_an_update(self) -> bool:
        """Replicas' sums of accumulated gradients would be restored only to within rounding."""
        parts = getattr(self.model.optimizer, "batches", 1)
        has_sums = parts > 1 and self._strategy.num_replicas_in_sync > 1
        return has_sums and bool(self.model.step.numpy() % parts)

    def _restore(self, arrays: Arrays) -> None:
        self._assign(arrays)
        for key, owner, name in self._remembered():
            value = arrays[key].item() if key in arrays else numbered(arrays, key) or None
            if value is not None:
                setattr(owner, name, value)

    def _restore_again(self) -> None:
        """Undoes what `fit` and other callbacks reset at the start of training and of an epoch."""
        self._restore(self._restored or {})
        self._restored, self._step = None, int(self.model.step.numpy())

    def _assign(self, arrays: Arrays) -> None:
        for name, variables in self._variables().items():
            for variable, value in zip(variables, numbered(arrays, name), strict=True):
                variable.assign(value)

    def _variables(self) -> dict[str, list[keras.Variable]]:
        encoder = self.model.encoder.variables
        in_encoder = set(map(id, encoder))
        return {
            "encoder": encoder,
            "model": [each for each in self.model.variables if id(each) not in in_encoder],
            "optimizer": self.model.optimizer.variables,
            "metrics": self.model.metrics_variables,
        }

    def _remembered(self) -> Iterator[tuple[str, Any, str]]:
        kinds: list[str] = []
        for owner in self._companions:
            kinds.append(kind := key_of(owner))
            stock = (v for k, v in _REMEMBERED_BY_KERAS_CALLBACKS.items() if isinstance(owner, k))
            for name in getattr(owner, "remembered", next(stock, ())):
                yield f"{kind}{kinds.count(kind)}.{name.lstrip('_')}", owner, name

    def _on_signal(self, number: int, frame: Any) -> None:
        is_repeat, self._signal = self._signal == number == signal.SIGINT, number
        if is_repeat or not self._unsaved:
            self._release_signals()

    def _release_signals(self) -> None:
        """Gives the signals back to their handlers, with the one that was put off, if any."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self._signal = self._signal, 0
        if number:
            signal.raise_signal(number)


class CheckpointFiles:
    """Keeps the newest checkpoint, and the good one before it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._good: list[Path] = []

    def write(self, step: int, arrays: Arrays) -> None:
        path = self.folder / f"step-{step:09}.npz"
        self.folder.mkdir(parents=True, exist_ok=True)
        with storage.replacing(path) as file:
            np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
        self._good = [*(each for each in self._good if each != path), path][-2:]
        for other in set(self.folder.glob("step-*.npz*")) - set(self._good):
            other.unlink()

    def newest(self) -> Arrays | None:
        """Returns the newest checkpoint that is whole, or None if training has not begun."""
        paths = sorted(self.folder.glob("step-*.npz"), reverse=True)
        for path in paths:
            with path.open("rb") as file:  # a file that cannot be opened may well be whole
                try:
                    arrays = _read(zipfile.ZipFile(file))
                    version = arrays["format_version"]
                except Exception as error:  # a damaged archive can fail in many ways
                    warnings.warn(f"Passing over the damaged {path}: {error}", stacklevel=2)
                    continue
            if version > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer tf_ssl. Upgrade to open it.")
            self._good = self._good or [path]
            return arrays
        if any(path.stem.strip("step-0") for path in paths):
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. Put a copy back, or delete that "
                "folder to train from the start."
            )
        return None


def numbered(arrays: Arrays, name: str) -> list[np.ndarray]:
    """Returns `name/0`, `name/1` and so on."""
    return [arrays[f"{name}/{i}"] for i in range(sum(k.startswith(f"{name}/") for k in arrays))]


def _read(archive: zipfile.ZipFile) -> Arrays:
    if damaged := archive.testzip():
        raise ValueError(f"wrong checksum for {damaged}")
    return {
        name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
        for name in archive.namelist()
    }
