"""The optimizers and the schedules that the papers use and Keras lacks."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tf_ssl.core import keras_compat


class _CoupledMomentum(keras_compat.Optimizer):
    """`m = momentum * m + direction; w -= lr * m`, with weight decay inside the direction."""

    nesterov = False

    def __init__(
        self, learning_rate: float | Schedule, weight_decay: float, momentum: float, **kwargs: Any
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"`momentum` must be in [0, 1). Received: momentum={momentum}.")
        if isinstance(learning_rate, int):
            learning_rate = float(learning_rate)
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        self.momentum = momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._momenta = self.add_optimizer_variables(variables, "momentum")
        self._decays = [*map(self.decay_of, variables)]

    def direction(self, gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
        raise NotImplementedError

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        index = self.index_of(variable)
        gradient = ops.cast(ops.convert_to_tensor(gradient, sparse=False), variable.dtype)
        direction = self.direction(gradient, ops.convert_to_tensor(variable), self._decays[index])
        momentum = self._momenta[index] * self.momentum + direction
        self.assign(self._momenta[index], momentum)
        step = direction + self.momentum * momentum if self.nesterov else momentum
        self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * step)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}


@keras.saving.register_keras_serializable("tf_ssl")
class SGD(_CoupledMomentum):
    """SGD as in PyTorch recipes: `m = momentum * m + g + weight_decay * w; w -= lr * m`.

    `keras.optimizers.SGD` keeps its decay out of the momentum, which makes the same number about
    ten times weaker, and keeps the learning rate inside it.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: Added to the gradient, times the weight.
        momentum: From 0 to below 1.
        nesterov: Use Nesterov's momentum.

    >>> weight = keras.Variable([1.0])
    >>> _ = SGD(0.5, weight_decay=0.5).apply([ops.ones(1)], [weight])  # 1 - 0.5 * (1 + 0.5)
    >>> weight.numpy()
    array([0.25], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: float | Schedule = 0.1,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, momentum, **kwargs)
        self.nesterov = nesterov

    def direction(self, gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
        return gradient + decay * weight

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "nesterov": self.nesterov}


@keras.saving.register_keras_serializable("tf_ssl")
class LARS(_CoupledMomentum):
    """Layer-wise adaptive rate scaling, as BYOL uses it.

    For each weight tensor: `d = g + weight_decay * w`, rescaled to the length `trust * |w|`; then
    `m = momentum * m + d; w -= lr * m`. Biases and batch-norm parameters (rank 1) take `d = g`.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: Added to the gradient, times the weight.
        momentum: From 0 to below 1.
        trust: The length of a step at a rate of 1, as a share of the weight's.

    >>> weight = keras.Variable([[3.0, 4.0]])
    >>> _ = LARS(1.0, trust=0.1).apply([ops.array([[0.0, 99.0]])], [weight])  # a step of |w| / 10
    >>> weight.numpy()
    array([[3. , 3.5]], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: float | Schedule = 0.3,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        trust: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, momentum, **kwargs)
        self.trust = trust

    def direction(self, gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
        if len(weight.shape) <= 1:
            return gradient
        step = gradient + decay * weight
        weight_norm, step_norm = (ops.sqrt(ops.sum(ops.square(x))) for x in (weight, step))
        adapts = ops.logical_and(weight_norm > 0, step_norm > 0)
        return step * ops.where(adapts, self.trust * weight_norm / step_norm, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "trust": self.trust}


def warmup_cosine(peak: float, steps: int, warmup_steps: int = 0) -> Schedule:
    """Returns a rate that rises from 0 to `peak`, then falls along a cosine to 0 at `steps`.

    Args:
        peak: The highest rate.
        steps: The length of training, in updates.
        warmup_steps: The updates that the rise takes.

    >>> schedule = warmup_cosine(2.0, steps=30, warmup_steps=10)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 20, 30)]
    [0.0, 1.0, 2.0, 1.0, 0.0]
    """
    if not 0 <= warmup_steps < steps:
        raise ValueError(
            "`warmup_steps` must be at least 0 and less than `steps`. "
            f"Received: warmup_steps={warmup_steps}, steps={steps}."
        )
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.0,
        warmup_target=float(peak),
        warmup_steps=warmup_steps,
        decay_steps=steps - warmup_steps,
    )


@keras.saving.register_keras_serializable("tf_ssl")
class WarmupDrops(Schedule):
    """A rate that rises from 0 to `peak`, and falls at each of the steps `drops`.

    It is multiplied by `factors` in turn, the last of which serves for all further drops.

    >>> schedule = WarmupDrops(1.0, drops=[4, 6], warmup_steps=2)
    >>> [round(float(schedule(step)), 3) for step in range(7)]
    [0.0, 0.5, 1.0, 1.0, 0.1, 0.1, 0.01]
    """

    def __init__(
        self,
        peak: float,
        drops: Sequence[int],
        warmup_steps: int = 0,
        factors: Sequence[float] = (0.1,),
    ) -> None:
        self.peak, self.drops, self.warmup_steps = peak, list(drops), warmup_steps
        self.factors = [*factors, *[factors[-1]] * len(drops)][: len(drops)]

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        rise = ops.minimum(step / self.warmup_steps, 1.0) if self.warmup_steps else 1.0
        has_fallen = step >= ops.array(self.drops, "float32")
        return self.peak * rise * ops.prod(ops.where(has_fallen, ops.array(self.factors), 1.0))

    def get_config(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("peak", "drops", "warmup_steps", "factors")}
