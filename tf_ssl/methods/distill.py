"""Distillation: BYOL's loss, with a frozen and pretrained teacher in the place of the target.

That is the experiment from which BYOL's paper starts (Grill et al. 2020, section 3).

Shapes: B images, D teacher features, N classes.
"""

from collections.abc import MutableMapping
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.losses import byol_loss, kl_divergence
from tf_ssl.methods.method import Method
from tf_ssl.methods.table import DistillSettings
from tf_ssl.networks.heads import mlp


@keras.saving.register_keras_serializable("tf_ssl")
class Distill(Method):
    """Trains `encoder`, without labels, to predict a teacher's features and class probabilities.

    The teacher is no part of the weights or the checkpoints. A `.keras` file does hold it.

    Args:
        encoder: The student: any Keras image model.
        teacher: A Keras model from pixels 0-255 to features, or to a dictionary of `embedding` and
            `logits`, such as `tf_ssl.load(run).network`. It sees the student's view, at its own
            size. Or (D, N), if the data gives its outputs side by side in the place of labels.
        augment: A layer for random augmentation, such as `Augment(32)`. The default is none.
        hidden_size: Width of the hidden layer of the predictor.
        is_multi_label: The teacher's logits each stand for a label of their own.
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> model = Distill(encoder, teacher=tf_ssl.resnet("resnet8", 16))
    >>> model.compile("adamw")
    >>> list(model.fit(images, verbose=0).history)
    ['loss']
    """

    teacher: Any

    def __init__(
        self,
        encoder: keras.Model,
        teacher: keras.Model | tuple[int, int],
        *,
        augment: keras.Layer | None = None,
        hidden_size: int = DistillSettings.hidden_size,
        is_multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.set_untracked(teacher=teacher)
        self.augment, self.hidden_size, self.is_multi_label = augment, hidden_size, is_multi_label
        self.label_count = None if isinstance(teacher, keras.Model) else 0

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        widths = self.teacher
        if self.label_count is None:
            widths = [each.shape[-1] for each in self._taught(ops.zeros((2, *self.image_shape)))]
        self.predictor = mlp(features, self.hidden_size, widths[0], name="predictor")
        self.class_head = layers.Dense(widths[1], name="class_head") if widths[1] else None
        if self.class_head:
            self.class_head.build((None, features))

    def outputs(self, images: Tensor, training: bool = False) -> dict[str, Tensor]:
        """Returns the student's `embedding`, its `prediction` of the teacher's, and `logits`."""
        features = self.encoder(images, training=training)
        found = {"embedding": features, "prediction": self.predictor(features, training=training)}
        return found | ({"logits": self.class_head(features)} if self.class_head else {})

    def objective(self, data: Any, training: bool) -> Tensor:
        """Returns the loss per image."""
        images = keras.utils.unpack_x_y_sample_weight(data)[0]
        images = self.augmented(self.augment, images) if training else self.plain(images)
        if self.label_count is None:
            target_bd, taught_bn = map(ops.stop_gradient, self._taught(images))
        else:
            target_bd, taught_bn = ops.split(data[1], [self.teacher[0]], axis=1)
        student = self.outputs(images, training)
        loss_b = byol_loss(student["prediction"], target_bd)
        if not self.class_head:
            return loss_b
        logits_bn = ops.cast(student["logits"], "float32")
        if self.is_multi_label:
            loss_bn = ops.binary_crossentropy(ops.sigmoid(taught_bn), logits_bn, from_logits=True)
            return loss_b + ops.sum(loss_bn, axis=1)
        return loss_b + kl_divergence(taught_bn, logits_bn)

    def train_step(self, data: Any) -> dict[str, Tensor]:
        self.loss_tracker.update_state(self.minimize(lambda: self.objective(data, training=True)))
        return self.get_metrics_result()

    def test_step(self, data: Any) -> dict[str, Tensor]:
        self.loss_tracker.update_state(self.objective(data, training=False))
        return self.get_metrics_result()

    def _taught(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if None not in (size := self.teacher.input_shape[1:3]) and size != images.shape[1:3]:
            images = ops.image.resize(images, size)
        found = self.teacher(ops.stop_gradient(images), training=False)
        found = found if isinstance(found, dict) else {"embedding": found}
        return found["embedding"], found.get("logits", found["embedding"][:, :0])

    def get_config(self) -> dict[str, Any]:
        names = ("teacher", "augment", "hidden_size", "is_multi_label")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        for number, variable in enumerate([self.step, *getattr(self.teacher, "weights", ())]):
            store[str(number)] = variable

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        for number, variable in enumerate([self.step, *getattr(self.teacher, "weights", ())]):
            variable.assign(store[str(number)])
