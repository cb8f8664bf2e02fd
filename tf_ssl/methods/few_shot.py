"""ProtoNet (Snell et al. 2017) and MetaOptNet (Lee et al. 2019), with SLA's labels or without.

Shapes: E episodes, N ways, I images of a class, Q of them queries, M transforms, D features.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl import solvers
from tf_ssl.augment import transforms as fixed
from tf_ssl.data.sampling import Episode
from tf_ssl.losses import cross_entropy
from tf_ssl.methods import support
from tf_ssl.methods.method import Method
from tf_ssl.methods.table import EpisodeSettings, MetaOptNetSettings
from tf_ssl.networks.encoders import Preprocess


@keras.saving.register_keras_serializable("tf_ssl")
class ProtoNet(Method):
    """Learns an encoder that tells new classes apart by the means of a few examples.

    `fit` takes arrays of images and labels, and draws episodes from them. Its `batch_size` counts
    images, and is a multiple of `ways * (shots + queries)`.

    Args:
        encoder: Any Keras image model.
        ways: Classes in an episode.
        shots: Examples of each class that the episode's classifier is fitted to.
        queries: Images of each class that it is then scored on.
        transforms: As for `SLA`: "rotation" trains on joint labels, and predicts by aggregation.
        label_smoothing: Share of each target that is spread over the wrong labels.
        initial_scale: Where the learned factor of the logits starts.
        augment: As for `Supervised`.
        preprocess: As for `BYOL`.
        seed: Fixes the episodes and their augmentation.
    """

    solver = "prototypes"
    episode: Episode

    def __init__(
        self,
        encoder: keras.Model,
        ways: int = EpisodeSettings.ways,
        shots: int = EpisodeSettings.shots,
        queries: int = EpisodeSettings.queries,
        *,
        transforms: str | Sequence[fixed.Transform] = EpisodeSettings.transforms,
        label_smoothing: float = EpisodeSettings.label_smoothing,
        initial_scale: float = EpisodeSettings.initial_scale,
        augment: keras.Layer | None = None,
        preprocess: Preprocess | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, preprocess, seed, **kwargs)
        EpisodeSettings(ways=ways, shots=shots, queries=queries, label_smoothing=label_smoothing)
        self.augment, self.label_smoothing = augment, label_smoothing
        self.initial_scale = initial_scale
        self.__dict__.update(
            episode=Episode(ways, shots, queries), transforms=fixed.listed(transforms)
        )
        self.accuracy = keras.metrics.Mean(name="accuracy")
        self.build_if_size_is_known()

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        self.transforms: list[fixed.Transform] = fixed.checked(self.transforms, self.image_shape)
        start = keras.initializers.Constant(self.initial_scale)
        self.scale = self.add_weight((), start, autocast=False, name="scale")

    def objective(self, images: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """Returns the loss, once for each image, and whether each query is classified rightly."""
        (n, shots, q), m = self.episode, len(self.transforms)
        features = fixed.features(self.encoder, images, self.transforms, self.image_shape, training)
        # An episode may lie across replicas, so each of them solves all episodes.
        features, _ = self.across_replicas(ops.cast(features, "float32"))
        features_enimd = ops.reshape(features, (-1, n, shots + q, m, features.shape[-1]))
        joint, aggregated_enqn = solvers.episode_logits(
            features_enimd, shots, solvers.SOLVERS[self.solver]
        )
        targets = solvers.joint_targets(np.arange(n).repeat(q), n, m)
        targets += self.label_smoothing * ((1 - targets) / (n * m - 1) - targets)
        loss = cross_entropy(self.scale * ops.reshape(joint, (-1, *targets.shape)), targets)
        hits_enq = ops.equal(ops.argmax(aggregated_enqn, axis=-1), np.arange(n)[:, None])
        return ops.mean(loss) * ops.ones_like(images[:, 0, 0, 0]), ops.cast(hits_enq, "float32")

    def train_step(self, data: Any) -> dict[str, Tensor]:
        images = self.augmented(self.augment, data[0], 0) if self.augment else self.pixels(data[0])
        return self.track(*self.descend(lambda: self.objective(images, training=True)))

    def test_step(self, data: Any) -> dict[str, Tensor]:
        return self.track(*self.objective(self.plain(data[0]), training=False))

    def track(self, loss_b: Tensor, hits_enq: Tensor) -> dict[str, Tensor]:
        self.loss_tracker.update_state(loss_b)
        self.accuracy.update_state(hits_enq)
        return self.get_metrics_result()

    def classifier(
        self, images: Any, labels: Any, class_names: Sequence[str] | None = None
    ) -> keras.Model:
        """Returns a classifier for the classes of a few examples, as `SLA.classifier` does."""
        pixels = fixed.expand(self.plain(images), self.transforms, self.image_shape)
        features = self.encoder.predict(pixels, verbose=0).reshape(
            len(images), len(self.transforms), -1
        )
        learner = support.Learner(self.solver, list(self.transforms), float(self.scale.numpy()))
        return learner.fit(self.encoder, features, np.ravel(labels), class_names).classifier()

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.loss_tracker, self.accuracy]

    @property
    def label_count(self) -> int:
        return 2**31 - 1  # labels only say which images belong together

    def get_config(self) -> dict[str, Any]:
        own = {"transforms": list(self.transforms), "label_smoothing": self.label_smoothing}
        own["initial_scale"] = self.initial_scale
        return {**super().get_config(), **self.episode._asdict(), **own, "augment": self.augment}


@keras.saving.register_keras_serializable("tf_ssl")
class MetaOptNet(ProtoNet):
    """Learns an encoder for a classifier that is solved anew in each episode.

    Args:
        solver: "svm" or "ridge". `ProtoNet` describes the other arguments.
    """

    def __init__(
        self,
        encoder: keras.Model,
        *args: Any,
        solver: str = MetaOptNetSettings.solver,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, *args, **kwargs)
        self.solver = MetaOptNetSettings(solver=solver).solver

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "solver": self.solver}
