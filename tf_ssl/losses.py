"""Loss functions. Those on logits and vectors compute in float32.

Shapes: B images, D features, N classes, M transforms.
"""

from keras import KerasTensor as Tensor
from keras import ops


def byol_loss(prediction_bd: Tensor, target_bd: Tensor) -> Tensor:
    """Returns `|n(q) - n(z)|^2 = 2 - 2 cos(q, z)` per image: [B], in [0, 4].

    Grill et al. 2020, eq. 2. No gradient reaches `target_bd`.

    >>> byol_loss([[1.0, 0.0]], [[0.0, 3.0]]).numpy()  # orthogonal
    array([2.], dtype=float32)
    """
    difference_bd = unit(prediction_bd) - ops.stop_gradient(unit(target_bd))
    return ops.sum(ops.square(difference_bd), axis=-1)


def cross_entropy(logits_bn: Tensor, targets_bn: Tensor) -> Tensor:
    """Returns `-sum_i y_i log softmax(logits)_i` over the last axis; `y` may be a mix of classes.

    >>> round(float(cross_entropy([0.0, 0.0], [1.0, 0.0])), 4)  # log 2
    0.6931
    """
    return -ops.sum(ops.multiply(targets_bn, _log_softmax(logits_bn)), axis=-1)


def kl_divergence(teacher_bn: Tensor, student_bn: Tensor) -> Tensor:
    """Returns `KL(softmax(teacher) | softmax(student))`, summed over classes: [B].

    >>> kl_divergence([[1.0, 2.0]], [[5.0, 6.0]]).numpy()  # the same distribution
    array([0.], dtype=float32)
    """
    log_teacher_bn = _log_softmax(teacher_bn)
    return ops.sum(ops.exp(log_teacher_bn) * (log_teacher_bn - _log_softmax(student_bn)), axis=-1)


def reverse_huber(errors: Tensor, threshold: Tensor) -> Tensor:
    """Returns each absolute error `e` up to `c`, the threshold, and `(e^2 + c^2) / 2c` beyond.

    >>> reverse_huber([1.0, 4.0], 2.0).numpy()
    array([1., 5.], dtype=float32)
    """
    threshold = ops.maximum(threshold, 1e-12)
    beyond = (ops.square(errors) + ops.square(threshold)) / (2 * threshold)
    return ops.where(ops.less_equal(errors, threshold), errors, beyond)


def smooth_l1(errors_n4: Tensor, threshold: float) -> Tensor:
    """Sums `e^2 / 2c` up to `c`, the threshold, and `|e| - c / 2` beyond, over the last axis.

    >>> smooth_l1([1.0, -3.0], 2.0).numpy()
    np.float32(2.25)
    """
    size = ops.abs(errors_n4)
    near = ops.minimum(size, threshold)
    return ops.sum(ops.square(near) / (2 * threshold) + size - near, axis=-1)


def matched(joint_bmnm: Tensor) -> Tensor:
    """Keeps SLA's logits whose guessed transform is the one applied: `A[b, j, i, j]` at b, i, j."""
    same_1m1m = ops.eye(joint_bmnm.shape[1], dtype="float32")[None, :, None, :]
    return ops.sum(joint_bmnm * same_1m1m, axis=1)  # LiteRT has no `diagonal`


def _log_softmax(logits: Tensor) -> Tensor:
    return ops.log_softmax(ops.cast(logits, "float32"))


def unit(vectors_bd: Tensor) -> Tensor:
    """Returns the vectors along the last axis at length 1."""
    vectors_bd = ops.cast(vectors_bd, "float32")
    squared_norm = ops.sum(ops.square(vectors_bd), axis=-1, keepdims=True)
    return vectors_bd * ops.rsqrt(ops.maximum(squared_norm, 1e-12))
