"""The optimizers and the schedules that the papers use and Keras lacks."""

import math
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
        super().__init__(_checked(learning_rate, momentum), weight_decay=weight_decay, **kwargs)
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
        weight_norm, step_norm = _norm(weight), _norm(step)
        adapts = ops.logical_and(weight_norm > 0, step_norm > 0)
        return step * ops.where(adapts, self.trust * weight_norm / step_norm, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "trust": self.trust}


@keras.saving.register_keras_serializable("tf_ssl")
class Muon(keras_compat.Optimizer):
    """Muon (Jordan 2024) for the kernels of convolutions, and AdamW for all other weights.

    A kernel's gradient, with Nesterov's momentum, is made nearly orthogonal as a matrix of one row
    per filter. The kernel steps along that, in proportion to its own size, and is then brought back
    to that size. This suits convolutions that batch norm follows. `keras.optimizers.Muon` gives
    convolutions to AdamW.

    Args:
        learning_rate: A number or a schedule: the length of a filter's step, as a share of its own.
        weight_decay: AdamW's, on weights of two or more dimensions.
        momentum: Of the kernels, from 0 to below 1.
        adam_share: AdamW's rate, as a share of `learning_rate`.

    >>> kernel = keras.Variable([[[[3.0, 0.0], [0.0, 4.0]]]])
    >>> _ = Muon(0.1).apply([ops.ones((1, 1, 2, 2))], [kernel])
    >>> round(float(ops.sum(kernel**2)))  # its size stays
    25
    """

    def __init__(
        self,
        learning_rate: float | Schedule = 0.1,
        weight_decay: float = 0.0,
        momentum: float = 0.8,
        adam_share: float = 0.025,
        **kwargs: Any,
    ) -> None:
        super().__init__(_checked(learning_rate, momentum), weight_decay=weight_decay, **kwargs)
        self.momentum, self.adam_share = momentum, adam_share

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._momenta = self.add_optimizer_variables(variables, "momentum")
        self._velocities: list[Any] = [
            # A depthwise kernel has one row, and nothing to be made orthogonal.
            None
            if each.ndim == 4 and each.shape[-1] > 1
            else self.add_variable_from_reference(each, "velocity")
            for each in variables
        ]
        self._decays = [self.decay_of(each) * (each.ndim > 1) for each in variables]

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        index, rate = self.index_of(variable), ops.cast(learning_rate, variable.dtype)
        weight = ops.convert_to_tensor(variable)
        gradient = ops.add(ops.zeros_like(weight), ops.cast(gradient, weight.dtype))  # not sparse
        step = self._kernel_step if self._velocities[index] is None else self._adam_step
        self.assign(variable, step(index, gradient, weight, rate))

    def _kernel_step(self, index: int, gradient: Tensor, kernel: Tensor, rate: Tensor) -> Tensor:
        momentum = self._momenta[index] * self.momentum + gradient
        self.assign(self._momenta[index], momentum)
        filters, size = kernel.shape[-1], ops.maximum(_norm(kernel), 1e-3)
        direction = orthogonalized(ops.reshape(gradient + self.momentum * momentum, (-1, filters)))
        moved = kernel - rate * size / filters**0.5 * ops.reshape(direction, kernel.shape)
        return moved * (size / (_norm(moved) + 1e-12))

    def _adam_step(self, index: int, gradient: Tensor, weight: Tensor, rate: Tensor) -> Tensor:
        count = ops.cast(self.iterations + 1, weight.dtype)
        mean = 0.9 * self._momenta[index] + 0.1 * gradient
        square = 0.99 * self._velocities[index] + 0.01 * ops.square(gradient)
        self.assign(self._momenta[index], mean)
        self.assign(self._velocities[index], square)
        step = mean / (1 - 0.9**count) / (ops.sqrt(square / (1 - 0.99**count)) + 1e-7)
        return weight - rate * self.adam_share * (step + self._decays[index] * weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "adam_share": self.adam_share}


def orthogonalized(matrix: Tensor) -> Tensor:
    """Three Newton-Schulz steps, which bring all but the smallest singular values near 1."""
    is_tall = (matrix.shape[0] or math.inf) > matrix.shape[1]  # a batch's size may be unknown
    x = (ops.transpose(matrix) if is_tall else matrix) / (_norm(matrix) + 1e-12)
    for _ in range(3):
        gram = x @ ops.transpose(x)
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return ops.transpose(x) if is_tall else x


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x)))


def _checked(learning_rate: float | Schedule, momentum: float) -> float | Schedule:
    if not 0 <= momentum < 1:
        raise ValueError(f"`momentum` must be in [0, 1). Received: momentum={momentum}.")
    return float(learning_rate) if isinstance(learning_rate, int) else learning_rate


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
