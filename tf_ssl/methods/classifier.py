"""What the methods with labels share: their input, their metrics and their plain models.

Shapes: B images, M transforms, N classes, D features.
"""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.augment import patches
from tf_ssl.augment import transforms as fixed
from tf_ssl.data.spec import InputSpec
from tf_ssl.losses import cross_entropy
from tf_ssl.methods.balance import Balance
from tf_ssl.methods.method import ON_TENSORFLOW, Method
from tf_ssl.methods.table import ClassifierSettings
from tf_ssl.networks.heads import CosineHead
from tf_ssl.serving.metadata import Metadata

if ON_TENSORFLOW:
    from tf_ssl.training import replicas

Logits = dict[str, Tensor]  # [B, N] for each head


class Classifier(Method):
    """A method that learns from labels. A subclass writes `objective`, and names its `heads`.

    Args:
        encoder: Any Keras image model. Feature maps are averaged to one vector per image.
        num_classes: Labels run from 0 to one less than this.
        transforms: For a subclass that calls `features_of_all`. The name of a set, such as
            "rotation"; or a list, starting with the identity, of names such as "90" and "180GBR",
            layers, and functions written in `keras.ops`.
        class_names: One per class, for exported models. The default is the indices as text.
        augment: A layer for random augmentation, such as `Augment(32)`. The default is none.
        cutmix: Chance of CutMix in each batch, after `augment`.
        label_smoothing: Share of a training target that is spread over all labels.
        head_scale: Size of a head's first weights, as a share of Keras's usual. `Muon` learns
            sooner with 0.1.
        balance: A `Balance`, for classes of very unequal size.
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> class Hinge(Classifier):
    ...     def objective(self, images, targets, training):
    ...         logits = self.class_head(self.encoder(images, training=training))
    ...         return keras.losses.categorical_hinge(targets, logits), {"accuracy": logits}
    >>> model = Hinge(encoder, num_classes=2)
    >>> model.compile("sgd")
    >>> sorted(model.fit(images, labels, verbose=0).history)
    ['accuracy', 'loss']
    """

    heads: tuple[str, ...] = ("accuracy",)  # each gives its name to a metric; cheapest first

    def __init__(
        self,
        encoder: keras.Model,
        num_classes: int,
        transforms: str | Sequence[fixed.Transform] = "0",
        *,
        class_names: Sequence[str] | None = None,
        augment: keras.Layer | None = None,
        cutmix: float = ClassifierSettings.cutmix,
        label_smoothing: float = ClassifierSettings.label_smoothing,
        head_scale: float = ClassifierSettings.head_scale,
        balance: Balance | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.set_untracked(transforms=fixed.listed(transforms))  # until they are checked
        names = range(num_classes) if class_names is None else class_names
        self.num_classes = self.label_count = int(num_classes)
        self.class_names = [str(name) for name in names]
        if num_classes < 2 or len(self.class_names) != num_classes:
            raise ValueError(
                "A classifier needs at least 2 classes, and one name for each if any. "
                f"Received: num_classes={num_classes} and {len(self.class_names)} names."
            )
        # The settings check their own values.
        ClassifierSettings(cutmix=cutmix, label_smoothing=label_smoothing, head_scale=head_scale)
        self.augment, self.cutmix, self.label_smoothing = augment, cutmix, label_smoothing
        if balance and len(balance.counts) != num_classes:
            raise ValueError(f"`balance` needs {num_classes} counts. Received: {balance.counts}.")
        self.head_scale, self.balance = head_scale, balance
        self.accuracies: dict[str, keras.Metric] = {}

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        """Returns the loss per image, and every head's logits."""
        raise NotImplementedError

    def class_loss(self, logits: Tensor, targets: Tensor, training: bool) -> Tensor:
        """Returns the cross-entropy over the last axis; in training, with the model's `balance`.

        That axis holds the classes, or SLA's joint labels, which count as their class does.
        """
        soft = targets
        if training and self.label_smoothing:
            soft = (1 - self.label_smoothing) * targets + self.label_smoothing / targets.shape[-1]
        if not (self.balance and training):
            return cross_entropy(logits, soft)
        per_class = targets.shape[-1] // self.num_classes
        margins, weights = (
            x.repeat(per_class) for x in (self.balance.margins, self.balance.weights)
        )
        loss = cross_entropy(ops.cast(logits, "float32") - targets * margins, soft)
        if self.balance.reweight_from is None:
            return loss
        # The optimizer's count is read in the graph, and checkpoints hold it.
        has_begun = self.optimizer.iterations >= self.balance.reweight_from
        weight = ops.where(has_begun, ops.sum(targets * weights, axis=-1), 1.0)
        return loss * weight / ops.mean(self.across_replicas(weight)[0])

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        self.class_head = self.dense(features, self.num_classes, "class_head")

    def infer(self, pixels: Tensor, head: str) -> tuple[Tensor, Tensor]:
        """Returns features [B, D] and logits [B, N], in as few passes as `head` allows."""
        features_bd = self.encoder(pixels, training=False)
        return features_bd, self.class_head(features_bd)

    def infer_all(self, pixels: Tensor) -> Logits:
        return {head: self.infer(pixels, head)[1] for head in self.heads}

    def passes(self, head: str) -> int:
        """Returns how often `head` runs the encoder for one image."""
        return 1

    def add_parts(self, size: tuple[int, int], features: int) -> None:
        self.build_heads(size, features)
        self.accuracies = {head: keras.metrics.Mean(name=head) for head in self.heads}
        self.transforms: list[fixed.Transform] = fixed.checked(self.transforms, self.image_shape)

    def features_of_all(self, images: Tensor, training: bool) -> Tensor:
        """Returns the features of every image under every transform, [B, M, D]."""
        return fixed.features(self.encoder, images, self.transforms, self.image_shape, training)

    def inspect(self, images: Any) -> None:
        if repeats := fixed.repeats(self.transforms, self.plain(images[:32])):
            warnings.warn(
                f"On these images, transforms {repeats} (counted from 0) repeat earlier ones, as "
                "colour orders do on gray images. They teach nothing; leave them out.",
                stacklevel=2,
            )

    def dense(self, features: int, outputs: int, name: str) -> keras.Layer:
        """Returns a head for classes or joint labels."""
        is_cosine = self.balance and self.balance.ldam
        layer = (CosineHead if is_cosine else self.linear)(outputs, name=name)
        layer.build((None, features))
        return layer

    def linear(self, outputs: int, name: str) -> layers.Dense:
        """Returns a layer that starts at `head_scale` times Glorot's weights."""
        start = keras.initializers.VarianceScaling(self.head_scale**2, "fan_avg", "uniform")
        return layers.Dense(outputs, kernel_initializer=start, name=name)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.loss_tracker, *self.accuracies.values()]

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Returns the probabilities of the last of `heads`, [B, N]."""
        return ops.softmax(ops.cast(self.infer(self.plain(images), self.heads[-1])[1], "float32"))

    def train_step(self, data: Any) -> dict[str, Tensor]:
        # Random augmentation comes first, so that an image's M versions share one crop and flip.
        images, targets_bn = self.training_batch(data)
        loss_b, logits = self.minimize(lambda: self.objective(images, targets_bn, training=True))
        return self.track(loss_b, logits, targets_bn)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        targets_bn = self.targets(data[1])
        loss_b, logits = self.objective(self.plain(data[0]), targets_bn, training=False)
        return self.track(loss_b, logits, targets_bn)

    def training_batch(self, data: Any) -> tuple[Tensor, Tensor]:
        """Returns augmented images, and each one's share of each class."""
        batch = self.augmented(self.augment, data[0]), self.targets(data[1])
        if not self.cutmix:
            return batch
        images, targets_bn = map(replicas.global_batch, batch)  # partners come from any replica
        draws = replicas.shared_draws(4 + ops.shape(images)[0], replicas.key(self, 1))
        images, targets_bn = patches.cutmix(images, targets_bn, draws, self.cutmix)
        return replicas.own_rows(images), replicas.own_rows(targets_bn)

    def track(self, loss_b: Tensor, logits: Logits, targets_bn: Tensor) -> dict[str, Tensor]:
        counts_b = ops.sum(targets_bn, axis=1)  # 0 for an image that only evens out a batch
        self.loss_tracker.update_state(loss_b, counts_b)
        for head, metric in self.accuracies.items():
            hits_b = ops.equal(ops.argmax(logits[head], axis=1), ops.argmax(targets_bn, axis=1))
            metric.update_state(ops.cast(hits_b, "float32"), counts_b)
        return self.get_metrics_result()

    def classifier(self, head: str | None = None) -> keras.Model:
        """Returns a model of stock Keras layers from pixels 0-255 to probabilities, [B, N].

        It shares this model's weights, but for LDAM's head, which it copies. Its `export(path)`
        writes a SavedModel that also takes encoded files and names the class. The default head
        is the last of `heads`.
        """
        head = head or self.heads[-1]
        about = Metadata("a classifier", list(self.class_names), head, {head: (1.0, 0.5)})
        network = self.inference_model(about)
        model = keras.Model(network.input, network.output["probabilities"], name=network.name)

        def write(filepath: Path | str, format: str = "tf_saved_model", **options: Any) -> None:
            from tf_ssl.serving import export, predictor  # these need TensorFlow

            if format == "tf_saved_model" and set(options) <= {"verbose"}:
                height, width, channels = self.image_shape
                spec = InputSpec(
                    image_size=height, image_width=width, channel_count=channels, framing="crop"
                )
                if channels not in (1, 3):  # their values are 0-255 already
                    spec = spec.replace(
                        file_channels=channels, channel_ranges=((0.0, 255.0),) * channels
                    )
                fitted = predictor.Predictor(lambda: network, spec, about)
                export.write(fitted, "saved_model", Path(filepath))
            else:
                keras.Model.export(model, filepath, format, **options)

        model.export = write  # on the instance, as a subclass could not be loaded without us
        if ON_TENSORFLOW:
            model.predict_step = functools.partial(replicas.predict_step, model)
        return model

    def inference_model(self, about: Metadata) -> keras.Model:
        """Returns a model from pixels to `embedding`, calibrated `logits` and `probabilities`."""
        head, activation = about.head, "sigmoid" if about.is_multi_label else "softmax"
        if not self.built:
            raise ValueError("The model does not know its image size yet. Call `fit` first.")
        if head not in self.heads:
            raise ValueError(f"`head` must be one of {', '.join(self.heads)}. Received: {head!r}.")
        pixels = keras.Input(self.image_shape, name="pixels")
        features, logits = self.infer(pixels, head)
        logits = layers.Rescaling(1 / about.temperature, dtype="float32", name="calibrate")(logits)
        probabilities = layers.Activation(activation, dtype="float32", name="probabilities")(logits)
        outputs = {"embedding": features, "logits": logits, "probabilities": probabilities}
        return keras.Model(pixels, outputs, name=f"classifier_{head}")

    def get_config(self) -> dict[str, Any]:
        own = {"augment": self.augment, "cutmix": self.cutmix, "balance": self.balance}
        own |= {"label_smoothing": self.label_smoothing, "head_scale": self.head_scale}
        own |= {"class_names": list(self.class_names), "transforms": list(self.transforms)}
        return {**super().get_config(), "num_classes": self.num_classes, **own}

    def targets(self, labels_b: Tensor) -> Tensor:
        """Returns each image's share of each class, [B, N]."""
        labels_b = ops.reshape(ops.cast(labels_b, "int32"), (-1, 1))
        return ops.cast(ops.equal(labels_b, ops.arange(self.num_classes, dtype="int32")), "float32")
