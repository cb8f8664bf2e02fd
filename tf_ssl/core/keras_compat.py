"""Every private name of Keras that tf_ssl uses, behind a public one.

An override of a name that Keras has dropped would be ignored in silence, so the names are checked
on import. setup.cfg caps Keras at the minor version that was tested.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

_CACHED_VALIDATION = "_use_cached_eval_dataset"
_NAMES: dict[type, list[str]] = {
    keras.Layer: ["def _flatten_layers("],
    keras.Function: ["def _run_through_graph("],
    keras.optimizers.Optimizer: [
        *("def _apply_weight_decay(", "def _get_current_learning_rate(", "def _use_weight_decay("),
        *("def _get_variable_index(", "self._iterations ", "self._learning_rate "),
        *("self._variables ", "self._trainable_variables "),
    ],
}
if keras.backend.backend() == "tensorflow":
    _NAMES[keras.Model] = ["def _maybe_symbolic_build(", "def _make_function(", _CACHED_VALIDATION]


class Model(keras.Model):
    """Lets `fit` run on several workers."""

    def set_untracked(self, **attributes: Any) -> None:
        """Sets attributes without Keras taking them for parts of the model, or wrapping them."""
        self.__dict__.update(attributes)

    def build_optimizer(self) -> None:
        optimizer = getattr(self, "optimizer", None)
        if optimizer is not None and not optimizer.built:
            with self.distribute_strategy.scope():
                optimizer.build(self.trainable_variables)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's own averages a batch over the replicas, which several workers cannot do."""
        self.build_optimizer()

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        strategy = self.distribute_strategy
        if strategy.num_replicas_in_sync == 1 or (
            strategy.num_replicas_in_sync == len(strategy.extended.worker_devices)
        ):
            return super()._make_function(step_function)
        # Keras averages the workers' logs along an axis, which plain numbers lack.
        return super()._make_function(
            lambda data: {name: value[None] for name, value in step_function(data).items()}
        )


class Optimizer(keras.optimizers.Optimizer):
    """Leaves weight decay to `update_step`, and has schedules count updates rather than batches."""

    @property
    def own_variables(self) -> list[keras.Variable]:
        return self._variables

    @property
    def trained_variables(self) -> list[keras.Variable]:
        return self._trainable_variables

    @property
    def batch_count(self) -> keras.Variable:
        return self._iterations

    def index_of(self, variable: keras.Variable) -> int:
        return self._get_variable_index(variable)

    def decay_of(self, variable: keras.Variable) -> float:
        return (self.weight_decay or 0.0) if self._use_weight_decay(variable) else 0.0

    def _get_current_learning_rate(self) -> Any:
        if isinstance(self._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
            return self._learning_rate(self.iterations)
        return super()._get_current_learning_rate()

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        """Turns off Keras's decoupled decay, which would come on top of ours."""


def all_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yields `layer` and every layer inside it, at any depth."""
    yield from layer._flatten_layers()


def replay(function: keras.Function, inputs: Any, apply: Callable[..., Any]) -> Any:
    """Runs a functional model, with `apply(operation, *args, **kwargs)` for each of its steps."""
    return function._run_through_graph(inputs, call_fn=apply)


def is_validation_within_fit(arguments: Mapping[str, Any]) -> bool:
    """Tells from the arguments of `evaluate` that `fit` has prepared the data already."""
    return bool(arguments.get(_CACHED_VALIDATION))


def is_augmentation(layer: keras.Operation) -> bool:
    """Keras's augmentation layers share no public base class."""
    return isinstance(layer, keras.layers.RandomFlip.__base__)


def missing_names() -> list[str]:
    """Looks in the source, since some are attributes of instances, or keys of arguments."""

    def code_of(owner: type) -> str:
        classes = (each for each in owner.__mro__ if each.__module__.startswith("keras."))
        return "".join(Path(inspect.getfile(each)).read_text("utf-8") for each in classes)

    sources = {owner: code_of(owner) for owner in _NAMES}
    return [n for owner, names in _NAMES.items() for n in names if n not in sources[owner]]


if missing := missing_names():
    raise ImportError(
        f"Keras {keras.__version__} lacks {', '.join(missing)}, which tf_ssl needs. Install the "
        "version of Keras that tf_ssl requires."
    )
