"""Trains a whole encoder on labels: fine-tuning, plain or with SLA, and training from scratch."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl import optimizers
from tf_ssl.data.batching import Batches
from tf_ssl.data.image_set import ImageSet
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.baselines import Supervised
from tf_ssl.methods.classifier import Classifier, Logits
from tf_ssl.methods.sla import SLA
from tf_ssl.networks.encoders import batch_norms, momentum_for
from tf_ssl.networks.precision import computing_in
from tf_ssl.protocols import frozen
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.fitted import Fitted
from tf_ssl.protocols.settings import DescentSettings, FinetuneSettings, RefitSettings
from tf_ssl.protocols.task import Task
from tf_ssl.runs import budget, devices
from tf_ssl.runs.messages import say

_GENTLE_RATE, _GENTLE_SHARE = 7e-3, 0.1  # the encoder learns at that share of the rate
_GENTLE_RATES, _SGD_RATES = (3e-3, 1e-2), (0.02, 0.1)  # to choose from


class Recipe(NamedTuple):
    learning_rate: float  # of SGD at a batch of 256; or if the training is gentle, of Adam
    steps: int
    batch_size: int
    weight_decay: float = 0.0
    crop_area: float | None = None
    sla: bool = False


def usual_recipe(backbone: Backbone, task: Task, sla: bool = False) -> Recipe:
    batch_size = min(32 if len(task.train) <= 500 else 64, len(task.train))
    per_epoch = len(task.train) // batch_size
    if backbone.is_trained:
        return Recipe(_GENTLE_RATE, max(30 * per_epoch, 200), batch_size, sla=sla)
    return Recipe(0.4, max(100 * per_epoch, 1500), batch_size, weight_decay=2e-3)


def search(
    backbone: Backbone, task: Task, values: Mapping[str, Any], hardware: devices.Devices
) -> Fitted:
    """Tries every combination of the settings' lists, and returns the best on validation images."""
    descent, settings = DescentSettings.pick(values), FinetuneSettings.pick(values)
    usual = usual_recipe(backbone, task, settings.sla)
    size = min(descent.batch_size or usual.batch_size, len(task.train))
    lengths = [math.ceil(epochs * (len(task.train) // size)) for epochs in descent.epochs]
    usual_rates = _GENTLE_RATES if settings.gentle else _SGD_RATES
    recipes = [
        Recipe(
            rate, steps, size, rate and decay / (rate * size / 256), descent.crop_area, usual.sla
        )
        for rate, steps, decay in itertools.product(
            descent.learning_rates or usual_rates,
            lengths or [descent.steps or usual.steps],
            settings.weight_decays,
        )
    ]
    head = frozen.logistic_head(backbone, task)[0] if settings.gentle else None

    def attempt(recipe: Recipe) -> tuple[tuple[float, float], Recipe, Fitted]:
        result = train(backbone, task, recipe, hardware, head)
        merit = task.merit(result.validation_logits, task.validation)
        say(f"Rate {recipe.learning_rate:g}, {recipe.steps:,} steps: {merit[0]:.1%} on validation")
        return merit, recipe, result

    _, recipe, best = max(map(attempt, recipes), key=lambda each: each[0])
    if not RefitSettings.pick(values).refit:
        return best
    refitted = train(backbone, task, recipe, hardware, head, also=task.validation, using=best.head)
    return refitted._replace(validation_logits=best.validation_logits)


def train(
    backbone: Backbone,
    task: Task,
    recipe: Recipe,
    hardware: devices.Devices,
    head: Head | None = None,
    *,
    seconds: float = math.inf,
    also: ImageSet | None = None,
    using: str | None = None,
) -> Fitted:
    """Trains on `task.train` and `also`, within `seconds`; gently, if given a fitted `head`.

    The result predicts by the head named `using`, or else by the best on validation images.
    """
    parts = [task.train, also] if also else [task.train]
    keras.utils.set_random_seed(task.seed)
    model = _new_model(backbone, task, recipe)
    batches = _batches([backbone.view(part) for part in parts], recipe.batch_size)
    norms = batch_norms(model.encoder)
    if head is None:
        for norm in norms:
            norm.momentum = momentum_for(batches.size // batches.batch_size)
        rate = optimizers.warmup_cosine(
            recipe.learning_rate * recipe.batch_size / 256, recipe.steps
        )
        optimizer = optimizers.SGD(rate, recipe.weight_decay, nesterov=True)
    else:
        # The statistics of a few labelled images would change the features under the fitted head.
        for norm in norms:
            norm.trainable = False
        _start_from(head, model, backbone.features(task.train), task.targets(task.train))
        model.pace_encoder(_GENTLE_SHARE)
        rate = optimizers.warmup_cosine(
            recipe.learning_rate, recipe.steps, min(recipe.steps // 10, 10)
        )
        optimizer = keras.optimizers.Adam(rate)
    model.compile(optimizer, jit_compile=hardware.uses_xla)
    timer, timetable = budget.StepTimer(), budget.Timetable(recipe.steps, seconds=seconds)
    with computing_in(hardware.precision_without_scaling, model):
        model.fit(batches, steps_per_epoch=recipe.steps, callbacks=[timer, timetable], verbose=0)

    by_head = backbone.frozen(lambda pixels, training: model.infer_all(pixels))(task.validation)
    name = using or max(model.heads, key=lambda each: task.score(by_head[each], task.validation))
    logits = backbone.frozen(lambda pixels, training: model.infer(pixels, name)[1])
    chosen = recipe._asdict() | {"steps": timetable.steps_done, "head": name}
    chosen["seconds"] = timer.seconds
    return Fitted(backbone, lambda: _plain(model), name, logits, by_head[name], parts, chosen)


class _SeveralLabels(Supervised):
    """For training only. An image's label is the number of its set of classes."""

    def __init__(self, encoder: keras.Model, sets_sn: np.ndarray, **kwargs: Any) -> None:
        super().__init__(encoder, sets_sn.shape[1], **kwargs)
        self._sets_sn = sets_sn.astype(np.float32)

    @property
    def label_count(self) -> int:
        return len(self._sets_sn)

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        logits_bn = ops.cast(self.class_head(self.encoder(images, training=training)), "float32")
        loss_bn = ops.binary_crossentropy(targets_bn, logits_bn, from_logits=True)
        return ops.sum(loss_bn, axis=1), {"accuracy": logits_bn}

    def targets(self, labels_b: Tensor) -> Tensor:
        return ops.take(self._sets_sn, labels_b, axis=0)


def _new_model(backbone: Backbone, task: Task, recipe: Recipe) -> Classifier:
    encoder, names = backbone.new_encoder(), task.class_names
    options: dict[str, Any] = {"class_names": names, "augment": backbone.augment(recipe.crop_area)}
    if task.is_multi_label and recipe.sla:
        raise UsageError("SLA needs one label an image. Leave out --sla.")
    if task.is_multi_label:
        return _SeveralLabels(encoder, task.data.sets(names), seed=task.seed, **options)
    options["balance"] = task.balance
    return (SLA if recipe.sla else Supervised)(encoder, len(names), seed=task.seed, **options)


def _start_from(head: Head, model: Classifier, features: np.ndarray, targets: np.ndarray) -> None:
    """A random head would wreck the features before it had learned anything itself."""
    # Scaled so that it is sure of its training images, whatever penalty it was fitted with.
    scale = min(1 / calibration.fit(head(features), targets).temperature, 1e3)
    kernel, bias = head.kernel * scale, np.maximum(head.bias * scale, -1e4)
    model.class_head.set_weights([kernel, bias])
    if isinstance(model, SLA):
        model.joint_head.set_weights([w.repeat(len(model.transforms), -1) for w in (kernel, bias)])


def _batches(parts: list[ImageSet], batch_size: int) -> Batches:
    starts = np.cumsum([0, *map(len, parts)])

    def read(indices: np.ndarray, places: np.ndarray) -> np.ndarray:
        side = parts[0].store.side
        images = np.empty((len(indices), side, side, 3), np.uint8)
        for part, start in zip(parts, starts, strict=False):
            own = (start <= indices) & (indices < start + len(part))
            images[own] = part.windows(indices[own] - start, places[own])
        return images

    return Batches(read, starts[-1], np.concatenate([part.labels for part in parts]), batch_size)


def _plain(model: Classifier) -> Classifier:
    """Returns a model that can be saved and loaded."""
    if not isinstance(model, _SeveralLabels):
        return model
    plain = Supervised(model.encoder, model.num_classes, class_names=model.class_names)
    plain.class_head.set_weights(model.class_head.get_weights())
    return plain
