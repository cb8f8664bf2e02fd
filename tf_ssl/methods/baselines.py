"""The three baselines of the SLA paper. All predict with one head, in one pass.

Shapes: B images, M transforms, N classes, D features.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.losses import cross_entropy
from tf_ssl.methods.classifier import Classifier, Logits


@keras.saving.register_keras_serializable("tf_ssl")
class Supervised(Classifier):
    """Ordinary training: `CE(u(x), y)`.

    Args:
        encoder: Any Keras image model.
        num_classes: Labels run from 0 to one less than this.
        **kwargs: `class_names`, `augment`, `balance` and the other options of `Classifier`.

    >>> model = Supervised(encoder, num_classes=2, augment=tf_ssl.Augment(8))
    >>> model.compile(tf_ssl.SGD(0.1))
    >>> history = model.fit(images, labels, verbose=0)
    """

    def __init__(self, encoder: keras.Model, num_classes: int, **kwargs: Any) -> None:
        super().__init__(encoder, num_classes, "0", **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: each for name, each in super().get_config().items() if name != "transforms"}

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        logits_bn = self.class_head(self.encoder(images, training=training))
        return self.class_loss(logits_bn, targets_bn, training), {"accuracy": logits_bn}


@keras.saving.register_keras_serializable("tf_ssl")
class DataAugmentation(Classifier):
    """Every transform keeps the label: `mean_j CE(u(t_j x), y)`.

    Args:
        encoder: Any Keras image model.
        num_classes: Labels run from 0 to one less than this.
        transforms: As for `Classifier`, which also describes the other arguments.

    >>> DataAugmentation(encoder, num_classes=2).transforms
    ['0', '90', '180', '270']
    """

    def __init__(
        self, encoder: keras.Model, num_classes: int, transforms: Any = "rotation", **kwargs: Any
    ) -> None:
        super().__init__(encoder, num_classes, transforms, **kwargs)

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        logits_bmn = self.class_head(self.features_of_all(images, training))
        loss_bm = self.class_loss(logits_bmn, targets_bn[:, None], training)
        return ops.mean(loss_bm, axis=1), {"accuracy": logits_bmn[:, 0]}


@keras.saving.register_keras_serializable("tf_ssl")
class MultiTask(DataAugmentation):
    """A second head names the transform: `mean_j CE(u(t_j x), y) + CE(v(t_j x), j)`.

    Args:
        encoder: Any Keras image model. The other arguments are those of `DataAugmentation`.

    >>> MultiTask(encoder, num_classes=2).transform_head.units
    4
    """

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        super().build_heads(size, features)
        self.transform_head = self.linear(len(self.transforms), name="transform_head")
        self.transform_head.build((None, features))

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        features_bmd = self.features_of_all(images, training)
        logits_bmn = self.class_head(features_bmd)
        loss_bm = self.class_loss(logits_bmn, targets_bn[:, None], training)
        loss_bm += cross_entropy(self.transform_head(features_bmd), ops.eye(len(self.transforms)))
        return ops.mean(loss_bm, axis=1), {"accuracy": logits_bmn[:, 0]}


def with_head(encoder: keras.Model, weights: Sequence[Any], names: list[str]) -> Supervised:
    """Returns a classifier whose head has this kernel and bias."""
    model = Supervised(encoder, len(names), class_names=names)
    model.class_head.set_weights(weights)
    return model
