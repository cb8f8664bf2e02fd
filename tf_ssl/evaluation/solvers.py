"""Linear classifiers fitted to a few examples, with gradients through the fit.

ProtoNet is by Snell et al. (2017); ridge and SVM heads are MetaOptNet's (Lee et al. 2019).

Shapes: E episodes, S support examples, N classes, D features. Each solver takes features [E, S, D]
and one-hot targets [S, N], and returns a kernel [E, D, N] and a bias [E, N].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.core.errors import UsageError
from tf_ssl.losses import matched, unit

Solver = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_RIDGE_PENALTY, _SVM_COST, _SVM_STEPS = 50.0, 0.1, 15
_MOST_SOLVED = 2**26  # numbers in the matrices that a solver inverts


def prototypes(support_esd: Tensor, targets_sn: Tensor) -> tuple[Tensor, Tensor]:
    """Scores by `-|q - mean|^2 / D`, less the `|q|^2` that all classes share."""
    means_edn, width = _class_means(support_esd, targets_sn), support_esd.shape[-1]
    return 2 * means_edn / width, -ops.sum(ops.square(means_edn), axis=1) / width


def cosine(support_esd: Tensor, targets_sn: Tensor) -> tuple[Tensor, Tensor]:
    """Scores by the angle to each class's mean direction. It suits any encoder's features."""
    means_end = unit(ops.swapaxes(_class_means(unit(support_esd), targets_sn), 1, 2))
    length_e11 = ops.mean(ops.norm(support_esd, axis=2, keepdims=True), axis=1, keepdims=True)
    return _without_bias(ops.swapaxes(means_end, 1, 2) * 10 / (length_e11 + 1e-12))


def ridge(support_esd: Tensor, targets_sn: Tensor) -> tuple[Tensor, Tensor]:
    """`X' (X X' + 50 I)^-1 Y`."""
    system_ess = _gram(support_esd, _RIDGE_PENALTY)
    return _from_dual(support_esd, ops.inv(system_ess) @ ops.cast(targets_sn, "float64"))


def svm(support_esd: Tensor, targets_sn: Tensor) -> tuple[Tensor, Tensor]:
    """Crammer and Singer's multi-class SVM."""
    return _from_dual(support_esd, svm_dual(_gram(support_esd, 1.0), targets_sn))


def svm_dual(hessian_ess: Tensor, targets_sn: Tensor, steps: int = _SVM_STEPS) -> Tensor:
    """Returns the `a` [E, S, N] that minimises `tr(a' H a) / 2 - sum(a * Y)`, in float64.

    Subject to `a <= 0.1 Y`, with rows that sum to 0. A primal-dual interior-point method runs
    without gradients, and one last Newton step then carries those of the solution, as in OptNet.
    """
    targets_ns = ops.cast(ops.transpose(targets_sn), "float64")
    classes, count = targets_ns.shape
    identity, fixed_ess = np.eye(count), ops.stop_gradient(hessian_ess)

    def inverses(stiffness_ens: Tensor) -> tuple[Tensor, Tensor]:
        blocks_enss = ops.inv(fixed_ess[:, None] + stiffness_ens[..., None] * identity)
        return blocks_enss, ops.inv(ops.sum(blocks_enss, axis=1, keepdims=True))

    def newton(force_ens: Tensor, blocks_enss: Tensor, coupling_e1ss: Tensor) -> Tensor:
        """Only the row sums join the classes, so each class has a small system of its own."""
        free_ens1 = blocks_enss @ force_ens[..., None]
        multipliers_e1s1 = coupling_e1ss @ ops.sum(free_ens1, axis=1, keepdims=True)
        return (free_ens1 - blocks_enss @ multipliers_e1s1)[..., 0]

    def pull(slack_ens: Tensor, hessian_ess: Tensor) -> Tensor:
        return targets_ns - (_SVM_COST * targets_ns - slack_ens) @ hessian_ess

    slack = ops.zeros_like(fixed_ess[:, :1]) + np.full((classes, 1), _SVM_COST / classes)
    price = pull(slack, fixed_ess) - ops.min(pull(slack, fixed_ess), axis=1, keepdims=True)
    price += 1 + ops.mean(price, axis=(1, 2), keepdims=True)
    for _ in range(steps):
        # Mehrotra's rule: see how far a bold step would get, and aim at a gap to match.
        factors, force = inverses(price / slack), pull(slack, fixed_ess)
        move = newton(force, *factors)
        change = price * (move / slack - 1)
        reach, gap = _reach(slack, -move, price, change), _mean_gap(slack, price)
        bold_gap = _mean_gap(slack - reach * move, price + reach * change)
        aim = ops.maximum(gap * (bold_gap / gap) ** 3, 1e-14) + move * change
        move = newton(force - aim / slack, *factors)
        change = price * (move / slack - 1) + aim / slack
        reach = 0.99 * _reach(slack, -move, price, change)
        slack, price = slack - reach * move, price + reach * change

    difference = newton(pull(slack, hessian_ess) - pull(slack, fixed_ess), *inverses(price / slack))
    return ops.swapaxes(_SVM_COST * targets_ns - slack + difference, 1, 2)


SOLVERS: dict[str, Solver] = {
    "prototypes": prototypes,
    "cosine": cosine,
    "ridge": ridge,
    "svm": svm,
}


def joint_targets(labels_s: np.ndarray, classes: int, transforms: int) -> np.ndarray:
    """Returns SLA's labels `y * M + j` of every example under every transform: [S * M, N * M]."""
    return np.kron(np.eye(classes)[labels_s], np.eye(transforms)).astype(np.float32)


def episode_logits(features_enimd: Tensor, shots: int, solver: Solver) -> tuple[Tensor, Tensor]:
    """Fits each episode's first `shots` of the I images of a class, under M transforms.

    Returns the other images' joint logits [E, N, Q, M, N, M], and those aggregated, [E, N, Q, N].
    Each pair of class and transform is a class of its own, so rotations are never pooled.
    """
    _, n, images, m, d = features_enimd.shape
    support_esd = ops.reshape(features_enimd[:, :, :shots], (-1, n * shots * m, d))
    kernel, bias = solver(support_esd, joint_targets(np.arange(n).repeat(shots), n, m))
    queries = ops.reshape(features_enimd[:, :, shots:], (-1, n * (images - shots) * m, d))
    joint_bmnm = ops.reshape(queries @ kernel + bias[:, None], (-1, m, n, m))
    aggregated_bn = ops.mean(matched(joint_bmnm), axis=2)
    shape = (-1, n, images - shots)
    return ops.reshape(joint_bmnm, (*shape, m, n, m)), ops.reshape(aggregated_bn, (*shape, n))


def _class_means(support_esd: Tensor, targets_sn: Tensor) -> Tensor:
    shares_sn = ops.divide(targets_sn, ops.sum(targets_sn, axis=0))
    return ops.swapaxes(support_esd, 1, 2) @ shares_sn


def _gram(support_esd: Tensor, diagonal: float) -> Tensor:
    """Features of one class are nearly parallel, which float32 could not invert."""
    # The inverse raises on a NaN, which still reaches the loss by way of the kernel.
    support_esd = ops.cast(ops.where(ops.abs(support_esd) < 1e6, support_esd, 0.0), "float64")
    return support_esd @ ops.swapaxes(support_esd, 1, 2) + diagonal * np.eye(support_esd.shape[1])


def _from_dual(support_esd: Tensor, dual_esn: Tensor) -> tuple[Tensor, Tensor]:
    return _without_bias(ops.swapaxes(support_esd, 1, 2) @ ops.cast(dual_esn, support_esd.dtype))


def _without_bias(kernel_edn: Tensor) -> tuple[Tensor, Tensor]:
    return kernel_edn, ops.zeros_like(kernel_edn[:, 0])


def _mean_gap(slack_ens: Tensor, price_ens: Tensor) -> Tensor:
    return ops.mean(slack_ens * price_ens, axis=(1, 2), keepdims=True)


def _reach(slack: Tensor, slack_change: Tensor, price: Tensor, price_change: Tensor) -> Tensor:
    """Returns the longest step, up to 1, that keeps each episode's slacks and prices positive."""
    fastest_fall = ops.maximum(-slack_change / slack, -price_change / price)
    return 1 / ops.maximum(ops.max(fastest_fall, axis=(1, 2), keepdims=True), 1.0)


class FewShotHead(NamedTuple):
    """How an encoder's features are turned into a classifier. The defaults suit any encoder."""

    solver: str = "cosine"
    transforms: Sequence[Any] = ("0",)
    scale: float = 1.0

    def check_size(self, examples: int, classes: int) -> None:
        m = len(self.transforms)
        systems = {"ridge": 1, "svm": classes * m}.get(self.solver, 0)
        if systems * (examples * m) ** 2 > _MOST_SOLVED:
            most = int((_MOST_SOLVED / systems) ** 0.5 / m)
            raise UsageError(
                f"For {classes:,} classes, this {self.solver} head takes up to {most:,} examples "
                f"in all. Received: {examples:,}. With so many, use tf_ssl.evaluate with "
                "`protocol=logistic`."
            )
