"""ProtoNet (Snell et al. 2017) and MetaOptNet (Lee et al. 2019), with SLA's labels or without.

Shapes: E episodes, N ways, I images of a class, Q of them queries, M transforms, D features.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment import transforms as fixed
from tf_ssl.data.sampling import Episode
from tf_ssl.evaluation import solvers
from tf_ssl.evaluation.solvers import FewShotHead
from tf_ssl.losses import cross_entropy
from tf_ssl.methods.baselines import Supervised
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.method import Method
from tf_ssl.methods.sla import SLA
from tf_ssl.methods.table import EpisodeSettings, MetaOptNetSettings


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
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> model = ProtoNet(encoder, ways=2, shots=2, queries=2)
    >>> model.compile("adamw")
    >>> history = model.fit(images, labels, verbose=0)
    >>> model.classifier(images[:4], labels[:4]).output_shape
    (None, 2)
    """

    solver = "prototypes"
    episode: Episode
    label_count = 2**31 - 1  # labels only say which images belong together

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
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        EpisodeSettings(ways=ways, shots=shots, queries=queries, label_smoothing=label_smoothing)
        self.augment, self.label_smoothing = augment, label_smoothing
        self.initial_scale = initial_scale
        self.set_untracked(
            episode=Episode(ways, shots, queries), transforms=fixed.listed(transforms)
        )
        self.accuracy = keras.metrics.Mean(name="accuracy")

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
        images = self.augmented(self.augment, data[0])
        return self.track(*self.minimize(lambda: self.objective(images, training=True)))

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
        head = FewShotHead(self.solver, list(self.transforms), float(self.scale.numpy()))
        model = from_examples(head, self.encoder, features, np.ravel(labels), class_names)
        return model.classifier()

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.loss_tracker, self.accuracy]

    def get_config(self) -> dict[str, Any]:
        own = {"transforms": list(self.transforms), "label_smoothing": self.label_smoothing}
        own["initial_scale"] = self.initial_scale
        return {**super().get_config(), **self.episode._asdict(), **own, "augment": self.augment}


@keras.saving.register_keras_serializable("tf_ssl")
class MetaOptNet(ProtoNet):
    """Learns an encoder for a classifier that is solved anew in each episode.

    Args:
        encoder: Any Keras image model.
        solver: "svm" or "ridge". `ProtoNet` describes the other arguments.

    >>> MetaOptNet(encoder, ways=5, shots=1, solver="ridge").episode.size
    35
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


def from_examples(
    head: FewShotHead,
    encoder: keras.Model,
    features_smd: np.ndarray,
    labels_s: np.ndarray,
    class_names: Sequence[str] | None = None,
) -> Classifier:
    """Solves for a classifier, from the features of S examples under each of the M transforms.

    Every solver is linear, so the result is an ordinary classifier that can be saved and exported.
    """
    counts, m = np.bincount(labels_s), len(head.transforms)
    if not counts.all():
        raise ValueError(f"Labels must run from 0 without gaps; {counts.argmin()} is missing.")
    head.check_size(len(labels_s), len(counts))
    support = ops.array(features_smd.reshape(1, -1, features_smd.shape[-1]), "float32")
    fitted = solvers.SOLVERS[head.solver](support, solvers.joint_targets(labels_s, len(counts), m))
    model: Classifier
    if m == 1:
        model = Supervised(encoder, len(counts), class_names=class_names)
    else:
        model = SLA(encoder, len(counts), head.transforms, False, class_names=class_names)
    if not model.built:
        raise ValueError("The encoder must have a fixed input size. Build it with one.")
    dense = model.class_head if m == 1 else model.joint_head
    dense.set_weights([head.scale * ops.convert_to_numpy(each[0]) for each in fitted])
    return model
