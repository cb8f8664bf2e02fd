"""What a method's `fit` does around Keras's own: checks, data, callbacks and resuming."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from tf_ssl.core import keras_compat
from tf_ssl.training import feeding
from tf_ssl.training.resume import Resume

_USUAL_BATCH_SIZE = 128


def fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: str | int = "auto",
    callbacks: Sequence[Any] | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    **kwargs: Any,
) -> keras.callbacks.History:
    """Trains as `keras.Model.fit` does, on arrays or any dataset of pixels 0-255."""
    _check(model, kwargs)
    if validation_split and validation_data is None:
        (x, y), validation_data = feeding.split_off(x, y, validation_split)
    feed = feeding.TrainingFeed(model, x, y, batch_size or _usual_batch_size(model), shuffle)
    validation_size = kwargs.pop("validation_batch_size", None) or feed.batch_size
    if validation_data is not None:
        images, labels, _ = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation_data = feeding.checked(model, images, labels, validation_size)
    callbacks = model.required_callbacks(keras.tree.flatten(callbacks or []))
    _point_monitors_up(model, callbacks)
    callbacks.sort(key=lambda callback: isinstance(callback, Resume))  # it saves the others
    resume = callbacks[-1] if callbacks and isinstance(callbacks[-1], Resume) else None
    steps = kwargs.pop("steps_per_epoch", None) or feed.steps_per_epoch(count=bool(resume))

    with contextlib.ExitStack() as stack:
        if resume:
            arguments = {"epochs": epochs, "initial_epoch": kwargs.get("initial_epoch", 0)}
            arguments |= {"steps_per_epoch": steps, **feed.description()}
            stack.enter_context(resume.around_fit(model, callbacks, arguments))
            kwargs["initial_epoch"] = resume.epoch
        return keras.Model.fit(
            model,
            feed.dataset(resume.batches_done if resume else None),
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_data=validation_data,
            shuffle=False,
            steps_per_epoch=steps,
            **kwargs,
        )


def evaluate(
    model: Any, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **more: Any
) -> Any:
    """Evaluates as `keras.Model.evaluate` does, on the kinds of data that `fit` takes."""
    if not keras_compat.is_validation_within_fit(more):
        x = feeding.checked(model, x, y, batch_size or _usual_batch_size(model))
    return keras.Model.evaluate(model, x, None, None, *args, **more)


def batches_per_update(model: keras.Model) -> int:
    batches, optimizer = 1, getattr(model, "optimizer", None)
    while optimizer is not None:  # one may wrap another
        batches *= getattr(optimizer, "batches", optimizer.gradient_accumulation_steps or 1)
        optimizer = getattr(optimizer, "inner_optimizer", None)
    return batches


def steps_done(model: Any) -> int:
    return int(model.step.numpy()) // batches_per_update(model)


def _usual_batch_size(model: Any) -> int:
    replicas = model.distribute_strategy.num_replicas_in_sync
    return model.episode.size * replicas if model.episode else _USUAL_BATCH_SIZE


def _point_monitors_up(model: keras.Model, callbacks: Sequence[Any]) -> None:
    """Stock callbacks know which way is better only for metrics that were passed to `compile`."""
    accuracies = {prefix + each.name for each in model.metrics[1:] for prefix in ("", "val_")}
    for callback in callbacks:
        if (
            getattr(callback, "monitor", None) in accuracies
            and vars(callback).get("mode") == "auto"
        ):
            callback.mode = "max"


def _check(model: keras.Model, arguments: dict[str, Any]) -> None:
    for name in ("sample_weight", "class_weight"):
        if arguments.get(name) is not None:
            raise ValueError(f"{type(model).__name__} does not take `{name}`. Leave it out.")
    if not model.compiled:
        raise ValueError("Call `compile(optimizer=...)` before `fit`.")
    optimizer: Any = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    joins_batches = optimizer.gradient_accumulation_steps or model.steps_per_execution > 1
    if joins_batches and model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            "Keras cannot run `gradient_accumulation_steps` or `steps_per_execution` on "
            "several replicas. Leave them out; `tf_ssl.Accumulate` can replace the first."
        )
