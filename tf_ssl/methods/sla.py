"""Self-supervised Label Augmentation (Lee, Hwang and Shin 2020).

One softmax covers every pair of class and transform, so the encoder is never asked to treat a
turned image as the same as an upright one.

Shapes: B images, M transforms, N classes, D features.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.transforms import Transform
from tf_ssl.losses import kl_divergence, matched
from tf_ssl.methods.classifier import Classifier, Logits
from tf_ssl.methods.table import SLASettings


@keras.saving.register_keras_serializable("tf_ssl")
class SLA(Classifier):
    """Trains a classifier on joint (class, transform) labels. It predicts in three ways:

    - `si`, single inference: the joint head on the image as it is. One pass.
    - `sd`, self-distillation: a second head, distilled from `ag`. One pass.
    - `ag`, aggregation: the joint head's mean logits over all transforms. M passes.

    Args:
        encoder: Any Keras image model.
        num_classes: Labels run from 0 to one less than this.
        transforms: "rotation", or another set or list, as for `Classifier`.
        distill: Train the `sd` head.
        large_loss: Sum the joint loss over transforms instead of averaging it.
        temperature: T of the distillation term.
        beta: Weight of the `sd` head's own cross-entropy.
        **kwargs: `class_names`, `augment`, `balance` and the other options of `Classifier`.

    >>> model = SLA(encoder, num_classes=2)
    >>> model.compile(tf_ssl.SGD(0.1))
    >>> history = model.fit(images, labels, verbose=0)
    >>> model.classifier("ag").output_shape
    (None, 2)
    """

    def __init__(
        self,
        encoder: keras.Model,
        num_classes: int,
        transforms: str | Sequence[Transform] = SLASettings.transforms,
        distill: bool = SLASettings.distill,
        *,
        large_loss: bool = SLASettings.large_loss,
        temperature: float = SLASettings.temperature,
        beta: float = SLASettings.beta,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, num_classes, transforms, **kwargs)
        settings = SLASettings(temperature=temperature, beta=beta)
        self.distill, self.large_loss = distill, large_loss
        self.temperature, self.beta = settings.temperature, settings.beta
        self.heads = ("sd", "si", "ag") if distill else ("si", "ag")

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        self.joint_head = self.dense(
            features, self.num_classes * len(self.transforms), "joint_head"
        )
        if self.distill:
            self.class_head = self.dense(features, self.num_classes, "class_head")

    def forward(self, images: Tensor, training: bool) -> tuple[Tensor, Tensor, Logits]:
        """Returns features, `A[image, transform applied, class, transform guessed]` and logits."""
        m, n = len(self.transforms), self.num_classes
        features_bmd = self.features_of_all(images, training)
        joint_bmnm = ops.reshape(ops.cast(self.joint_head(features_bmd), "float32"), (-1, m, n, m))
        matched_bnm = matched(joint_bmnm)
        logits = {"si": matched_bnm[:, :, 0], "ag": ops.mean(matched_bnm, axis=2)}
        if self.distill:
            logits["sd"] = ops.cast(self.class_head(features_bmd[:, 0]), "float32")
        return features_bmd[:, 0], joint_bmnm, logits

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        _, joint_bmnm, logits = self.forward(images, training)

        # Cross-entropy on the joint label (y, j), in one softmax over all N * M.
        m, n = len(self.transforms), self.num_classes
        joint_targets = targets_bn[:, None, :, None] * ops.eye(m, dtype="float32")[:, None]
        loss_bm = self.class_loss(
            ops.reshape(joint_bmnm, (-1, m, n * m)),
            ops.reshape(joint_targets, (-1, m, n * m)),
            training,
        )
        loss_b = ops.sum(loss_bm, axis=1) if self.large_loss else ops.mean(loss_bm, axis=1)

        if self.distill:
            teacher_bn = ops.stop_gradient(logits["ag"]) / self.temperature
            student_bn = logits["sd"] / self.temperature
            loss_b += self.temperature**2 * kl_divergence(teacher_bn, student_bn)
            loss_b += self.beta * self.class_loss(logits["sd"], targets_bn, training)
        return loss_b, logits

    def infer(self, pixels: Tensor, head: str) -> tuple[Tensor, Tensor]:
        if head == "ag":
            features_bd, _, logits = self.forward(pixels, training=False)
            return features_bd, logits["ag"]
        features_bd = self.encoder(pixels, training=False)
        if head == "sd":
            return features_bd, self.class_head(features_bd)
        # The joint labels run class by class, so every M-th is a class without a transform.
        return features_bd, self.joint_head(features_bd)[:, :: len(self.transforms)]

    def infer_all(self, pixels: Tensor) -> Logits:
        return self.forward(pixels, training=False)[2]  # one pass serves every head

    def passes(self, head: str) -> int:
        return len(self.transforms) if head == "ag" else 1

    def get_config(self) -> dict[str, Any]:
        names = ("distill", "large_loss", "temperature", "beta")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
