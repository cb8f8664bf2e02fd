"""The training step of tf_ssl's methods, as one compiled JAX function. It needs no TensorFlow."""

import os

os.environ["KERAS_BACKEND"] = "jax"

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import keras
import numpy as np

from tf_ssl import BYOL
from tf_ssl.core.errors import UsageError
from tf_ssl.runs import config as configs
from tf_ssl.tasks import building, defaults

Values = Mapping[str, Any]

_NEED_TENSORFLOW = ["minutes", "accumulate", "cutmix", "per_class", "labeled", "devices"]
_NEED_TENSORFLOW += ["encoder_rate", "head_warmup", "freeze_batch_norm", "centre_crop", "group_by"]
_NEED_TENSORFLOW += ["balance", "reweight_from", "imbalance", "small_views"]


class State(NamedTuple):
    trainable: list[Any]
    others: list[Any]  # batch-norm statistics, and BYOL's target
    optimizer: list[Any]


def resolve(given: Values, side: int) -> Any:
    """Returns a `RunConfig`, with what the flags leave open as `tf_ssl.train` has it on a GPU."""
    configs.check_given(given)
    config = configs.config_of(given).with_defaults(
        encoder="resnet18", image_size=side, batch_size=256, held_out=0.1
    )
    if refused := [name for name in _NEED_TENSORFLOW if name in given]:
        raise UsageError(f"--{refused[0]} needs tf_ssl.train. Leave it out.")
    if config.precision == "mixed_float16":
        raise UsageError("On JAX, the loss is not scaled. Give --precision=mixed_bfloat16.")
    if config.entry.family == "few_shot":
        raise UsageError(f"--method={config.method} needs tf_ssl.train.")
    if config.encoder_spec.weights or config.shape[:2] != (side, side):
        raise UsageError(f"On JAX, give a new --encoder, and the images' own size of {side}.")
    if config.precision == "auto":
        on_gpu = jax.default_backend() == "gpu"
        config = config.replace(precision="mixed_bfloat16" if on_gpu else "float32")
    if config.entry.family == "classification":
        return defaults.classification(config, is_pretrained=False)
    return defaults.pretraining(config, on_gpu=True, is_pretrained=False)


def build(config: Any, classes: int, steps: int) -> tuple[Any, State]:
    keras.utils.set_random_seed(config.seed)
    has_labels = config.entry.family == "classification"
    encoder = building.new_encoder(config, not has_labels and config.needs_any_size)
    model = building.method(config, encoder, **({"num_classes": classes} if has_labels else {}))
    model.compile(building.optimizer(config, steps))
    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    # Copies, as each step gives up the arrays of the last.
    return model, State(*([jax.numpy.array(each.value) for each in group] for group in groups))


def holding(model: Any, trainable: list[Any], others: list[Any]) -> keras.StatelessScope:
    """Returns a scope in which the model's variables have these values."""
    variables = model.trainable_variables + model.non_trainable_variables
    return keras.StatelessScope(list(zip(variables, trainable + others, strict=True)))


def compile_step(model: Any, images: np.ndarray, labels: np.ndarray) -> Callable[..., Any]:
    """Returns `step(state, rows, number, tau)`, which gives the next state and the loss."""

    def loss(trainable: list[Any], others: list[Any], inputs: list[Any]) -> Any:
        with holding(model, trainable, others) as scope:
            result = model.objective(*inputs, training=True)
        mean = (result[0] if model.label_count else result).mean()
        return mean, [scope.get_current_value(each) for each in model.non_trainable_variables]

    def step(state: State, data: Any, rows: Any, number: Any, tau: Any) -> tuple[State, Any]:
        layers = [model.augment] if model.label_count else model.views
        key = jax.random.fold_in(jax.random.key(model.seed), number)
        draws = jax.random.uniform(key, (len(layers), len(rows), layers[0].draws_per_image))
        with jax.default_matmul_precision("float32"):  # crops are matrix products
            inputs = [layer(data[0][rows], own) for layer, own in zip(layers, draws, strict=True)]
        inputs += [model.targets(data[1][rows])] if model.label_count else []
        (mean, others), gradients = jax.value_and_grad(loss, has_aux=True)(*state[:2], inputs)
        trainable, slots = model.optimizer.stateless_apply(
            state.optimizer, gradients, state.trainable
        )
        with holding(model, trainable, others) as scope:
            if isinstance(model, BYOL):
                model.target.update(1 - tau)
        others = [scope.get_current_value(each) for each in model.non_trainable_variables]
        return State(trainable, others, slots), mean

    compiled, data = jax.jit(step, donate_argnums=0), jax.device_put((images, labels))
    return lambda state, *arguments: compiled(state, data, *arguments)
