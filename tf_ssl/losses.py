"""Loss functions. All compute in float32 and return one value per image.

Shapes: B images, D features.
"""

from keras import KerasTensor as Tensor
from keras import ops


def byol_loss(prediction_bd: Tensor, target_bd: Tensor) -> Tensor:
    """Returns `|n(q) - n(z)|^2 = 2 - 2 cos(q, z)` per image: [B], in [0, 4].

    Grill et al. 2020, eq. 2. No gradient reaches `target_bd`.

    >>> byol_loss([[1.0, 0.0]], [[0.0, 3.0]]).numpy()  # orthogonal
    array([2.], dtype=float32)
    """
    difference_bd = _unit(prediction_bd) - ops.stop_gradient(_unit(target_bd))
    return ops.sum(ops.square(difference_bd), axis=-1)


def _unit(vectors_bd: Tensor) -> Tensor:
    vectors_bd = ops.cast(vectors_bd, "float32")
    squared_norm = ops.sum(ops.square(vectors_bd), axis=-1, keepdims=True)
    return vectors_bd * ops.rsqrt(ops.maximum(squared_norm, 1e-12))
