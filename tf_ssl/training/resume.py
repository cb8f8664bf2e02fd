"""The callback that lets `fit` in user code take up where it was stopped."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.training import workers
from tf_ssl.training.checkpoints import Arrays, Checkpointing, key_of


class Resume(Checkpointing):
    """Resumes a method's `fit` from where an earlier process stopped in the same call.

    Weights, optimizer, schedules, data order and random draws all carry on, mid-epoch too.
    Ctrl-C and SIGTERM save before they take effect. A finished `fit` only loads its result.

    Args:
        folder: Where the checkpoints go. One process at a time can use it.
        seconds: Time between checkpoints.

    >>> model = tf_ssl.Supervised(encoder, num_classes=2)
    >>> model.compile(tf_ssl.SGD(0.1))
    >>> history = model.fit(images, labels, callbacks=[Resume("checkpoints")], verbose=0)
    """

    checkpoint_key = "Resume"
    remembered = ("settings", "seed", "epoch", "calls", "batches_done", "finished")

    def __init__(self, folder: Path | str, seconds: float = 120) -> None:
        super().__init__(folder, seconds)

    @contextlib.contextmanager
    def around_fit(
        self, model: Any, callbacks: Sequence[Any], arguments: Mapping[str, Any]
    ) -> Iterator[None]:
        """Restores the model. `fit` then starts at `self.epoch`, after `self.batches_done`."""
        self.settings = json.dumps({**arguments, **_plain_settings(model)}, default=str)
        self.seed, self.epoch = model.seed, arguments["initial_epoch"]
        self.calls = 0  # of the training function, in this epoch
        self.batches_done, self.finished = 0, False
        is_chief = workers.is_chief(model.distribute_strategy)
        with storage.claimed(self._files.folder) if is_chief else contextlib.nullcontext():
            self.open(model, callbacks)
            if model.seed != self.seed:
                model.seed, model.train_function = self.seed, None
            self._first_step = int(model.step.numpy()) - self.batches_done
            if self.finished:
                self.epoch = arguments["epochs"]
                log.warning(f"{self._files.folder} holds the finished fit.")
            model.make_train_function()
            self._train = model.train_function
            try:
                with self.watching():
                    yield
            finally:
                model.train_function = self._train

    def check(self, arrays: Arrays) -> None:
        before = json.loads(arrays[f"{key_of(self)}1.settings"].item())
        if self.model.step.numpy():  # it has trained here, and a callback may have set the rate
            before = {k: v for k, v in before.items() if not k.endswith("learning_rate")}
        now = json.loads(self.settings)
        if before.pop("first_batch", None) != now.get("first_batch"):
            warnings.warn(  # an unseeded shuffle does that too, so it is no ground to refuse
                f"The dataset starts with other images than in {self._files.folder}. "
                "If it is other data, stop, and choose a new folder.",
                stacklevel=2,
            )
        for name, value in now.items():
            if before.get(name, value) != value:
                raise UsageError(
                    f"The fit in {self._files.folder} has {name}={before[name]}. Received: "
                    f"{value}. Give the same again, or choose a new folder."
                )
        super().check(arrays)

    def set_model(self, model: keras.Model) -> None:
        if not hasattr(model, "build_optimizer"):
            raise TypeError(f"Resume needs a tf_ssl method, such as BYOL. Received: {model}.")
        super().set_model(model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._to_pass_over = self.calls if self._restored else 0
        self.epoch, self.calls = epoch, 0
        if self._to_pass_over:  # Keras starts no epoch in its middle, so the first steps are idle
            self.model.train_function = lambda iterator: self.model.get_metrics_result()
        else:
            super().on_epoch_begin(epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.calls += 1
        if self.calls == self._to_pass_over:
            self.model.train_function = self._train
            self._restore_again()
        elif self.calls > self._to_pass_over:
            super().on_train_batch_end(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._unsaved:  # so that a signal need not wait for validation
            self.save()

    def on_train_end(self, logs: Any = None) -> None:
        if not self.finished:
            self.finished = True
            self.save()

    def save(self) -> bool:
        self.batches_done = int(self.model.step.numpy()) - self._first_step
        return super().save()


def _plain_settings(model: keras.Model) -> dict[str, Any]:
    """Returns the model's and the optimizer's settings, without the names that Keras counts up."""

    def flatten(prefix: str, config: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(config, dict | list | tuple):
            yield prefix.strip("."), config
            return
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            if key not in ("name", "seed", "encoder", "shared_object_id", "build_config"):
                yield from flatten(prefix if key == "config" else f"{prefix}.{key}", value)

    def of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [of(each) for each in value]
        if type(value).__module__.startswith("tf_ssl"):  # users' own layers may have no config
            return value.get_config()
        return value if isinstance(value, int | float | str) else None

    own = {name: of(value) for name, value in model.get_config().items()}
    optimizer = {"kind": type(model.optimizer).__name__}
    with contextlib.suppress(NotImplementedError, TypeError):  # nor need their own schedules
        optimizer |= model.optimizer.get_config()
    return dict(flatten("", {"method": type(model).__name__, **own, "optimizer": optimizer}))
