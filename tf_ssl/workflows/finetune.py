"""Trains a whole encoder on labels, with the settings and the steps of a classification run."""

import contextlib
import itertools
import math
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple, cast

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.listing import digest
from tf_ssl.evaluation import calibration
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.baselines import Supervised, with_head
from tf_ssl.methods.classifier import Classifier, Logits
from tf_ssl.methods.sla import SLA
from tf_ssl.networks.encoders import batch_norms, momentum_for
from tf_ssl.networks.published import vit
from tf_ssl.runs.config import ClassificationConfig
from tf_ssl.runs.finished import Run
from tf_ssl.tasks import building, defaults, steps
from tf_ssl.training.callbacks import StepTimer, TimeLimit
from tf_ssl.training.checkpoints import Checkpointing
from tf_ssl.training.devices import Devices
from tf_ssl.workflows import linear_probes
from tf_ssl.workflows.candidates import Candidate, FrozenEncoder
from tf_ssl.workflows.labels import LabeledSplits
from tf_ssl.workflows.protocol_settings import EvaluateConfig

_ADAM_RATE, _ADAM_RATES, _SGD_RATES = 7e-3, (3e-3, 1e-2), (0.02, 0.1)  # the usual, and to try
_SHORTEST = 1e-6  # a warm-up that lasts for its `shortest_warmup` steps
# The statistics of a few images would change the features under the probe's head.
_AFTER_A_PROBE = {"optimizer": "adamw", "freeze_batch_norm": True, "warmup": _SHORTEST}
_FROM_A_NEW_HEAD = {"optimizer": "sgd", "nesterov": True, "warmup": 0.0}


class Recipe(NamedTuple):
    """What a search varies, and a result reports."""

    learning_rate: float  # of SGD at a batch of 256; or after a linear probe, of Adam
    steps: int
    batch_size: int
    weight_decay: float = 0.0
    crop_area: float | None = None
    sla: bool = False


class FineTuning(contextlib.ExitStack):
    """Checkpoints each candidate in the run, until the block ends without an error.

    So the same evaluation, if it was stopped, resumes every candidate where it stood.
    """

    def __init__(self, run: Run, devices: Devices) -> None:
        super().__init__()
        self.devices, self._run, self._folders = devices, run, set[Path]()

    def usual_recipe(
        self, encoder: FrozenEncoder, labels: LabeledSplits, sla: bool = False
    ) -> Recipe:
        size = self._shareable(32 if len(labels.train) <= 500 else 64, labels)
        per_epoch = len(labels.train) // size
        if encoder.is_pretrained:
            return Recipe(_ADAM_RATE, max(30 * per_epoch, 200), size, sla=sla)
        return Recipe(0.4, max(100 * per_epoch, 1500), size, weight_decay=2e-3)

    def search(
        self, encoder: FrozenEncoder, labels: LabeledSplits, config: EvaluateConfig
    ) -> Candidate:
        """Tries every combination of the lists, and returns the best on validation images."""
        usual = self.usual_recipe(encoder, labels, config.sla)
        size = self._shareable(config.batch_size or usual.batch_size, labels)
        lengths = [math.ceil(epochs * (len(labels.train) // size)) for epochs in config.epochs]
        grid = itertools.product(
            config.learning_rates or (_ADAM_RATES if config.gentle else _SGD_RATES),
            lengths or [config.steps or usual.steps],
            config.weight_decays,
        )
        head = linear_probes.logistic_head(encoder, labels)[0] if config.gentle else None

        def attempt(rate: float, count: int, decay: float) -> tuple[Any, Recipe, Candidate]:
            decay = rate and decay / (rate * size / 256)
            recipe = Recipe(rate, count, size, decay, config.crop_area, usual.sla)
            result = self.train(encoder, labels, recipe, head)
            merit = labels.merit(result.validation_logits, labels.validation)
            log.info(f"Rate {rate:g}, {count:,} steps: {merit[0]:.1%} on validation")
            return merit, recipe, result

        _, recipe, best = max(itertools.starmap(attempt, grid), key=lambda each: each[0])
        if not config.refit:
            return best
        refitted = self.train(encoder, labels, recipe, head, refit_of=best)
        return refitted._replace(validation_logits=best.validation_logits)

    def train(
        self,
        encoder: FrozenEncoder,
        labels: LabeledSplits,
        recipe: Recipe,
        head: Head | None = None,
        seconds: float = math.inf,
        refit_of: Candidate | None = None,
    ) -> Candidate:
        """Trains within `seconds`, from the linear probe `head` if there is one.

        A refit also trains on the validation images, and predicts by the same head as before.
        """
        parts = [labels.train, labels.validation] if refit_of else [labels.train]
        images = cast(Dataset, _Joined([*map(encoder.view, parts)]))
        config = _config(encoder, labels, recipe, head, self.devices.fastest_precision)
        model = steps.new_model(lambda: _model(encoder, labels, config), config, self.devices)
        steps.compile(model, config, self.devices, recipe.steps)
        if head:
            _start_from(head, model, encoder.features(labels.train), labels.targets(labels.train))
        for norm in () if head else batch_norms(model.encoder):  # as in BYOL's fine-tuning
            norm.momentum = momentum_for(len(images) // recipe.batch_size)

        timer, limit = StepTimer(), TimeLimit(recipe.steps, seconds)
        folder = self._folder_for(config, b"".join(part.identity for part in parts), labels)
        checkpoints = Checkpointing(folder, config.checkpoint_seconds, saves_start=False)
        with steps.failures_explained(folder, self.devices, "Lower `batch_size`."):
            if checkpoints.open(model, [timer, limit]):
                log.info(f"Resuming a candidate from step {limit.steps_done:,}.")
            with checkpoints.watching():
                steps.fit(model, config, images, limit.batches_left, [timer, limit, checkpoints])
                checkpoints.save()
        steps.freeze_batch_norm(model, config, False)

        by_head = encoder.batched(model.infer_all)(labels.validation)
        best = max(model.heads, key=lambda each: labels.score(by_head[each], labels.validation))
        name = refit_of.head if refit_of else best
        logits = encoder.batched(lambda pixels: model.infer(pixels, name)[1])
        used = recipe._asdict() | {
            "steps": limit.steps_done,
            "head": name,
            "seconds": timer.seconds,
        }

        def features(images: Dataset) -> np.ndarray:
            return encoder.batched(model.encoder)(images)

        return Candidate(
            encoder, lambda: _savable(model), name, logits, features, by_head[name], parts, used
        )

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for folder in () if any(error) else self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _shareable(self, batch_size: int, labels: LabeledSplits) -> int:
        size, replicas = min(batch_size, len(labels.train)), self.devices.replicas
        return size // replicas * replicas or size

    def _folder_for(
        self, config: ClassificationConfig, images: bytes, labels: LabeledSplits
    ) -> Path:
        if not os.access(self._run.path, os.W_OK):
            return self.enter_context(storage.scratch())
        stamp = (
            Path(config.encoder).stat().st_mtime_ns if config.encoder_spec.weights == "file" else 0
        )
        identity = ascii((config, stamp, labels.is_balanced)).encode() + images
        folder = self._run.path / f"finetuning-{digest(identity):016x}"
        if folder not in self._folders:
            self.enter_context(storage.claimed(folder))
            self._folders.add(folder)
        return folder


def _config(
    encoder: FrozenEncoder, labels: LabeledSplits, recipe: Recipe, head: Head | None, precision: str
) -> ClassificationConfig:
    if labels.is_multi_label and recipe.sla:
        raise UsageError("SLA needs one label an image. Leave out `sla`.")
    pace = {"encoder_rate": 0.1 if head else 1.0}
    if head and vit.found_in(encoder.model):
        pace = defaults.TRANSFORMER_PACE
    return encoder.config(
        recipe.crop_area,
        method="sla" if recipe.sla else "supervised",
        seed=labels.seed,
        steps=recipe.steps,
        batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate * (1 if head else recipe.batch_size / 256),
        weight_decay=recipe.weight_decay,
        schedule="cosine",
        shortest_warmup=min(recipe.steps // 10, 10),
        balance="weights" if labels.is_balanced else "none",
        precision=precision,
        **pace,
        **(_AFTER_A_PROBE if head else _FROM_A_NEW_HEAD),
    )


def _model(
    encoder: FrozenEncoder, labels: LabeledSplits, config: ClassificationConfig
) -> Classifier:
    names, copy = labels.class_names, encoder.new_copy(config.seed)
    if labels.is_multi_label:
        sets = labels.data.sets(names)
        return building.method(config, copy, _MultiLabel, sets_sn=sets, class_names=names)
    return building.method(
        config, copy, num_classes=len(names), class_names=names, balance=labels.balance
    )


def _start_from(head: Head, model: Classifier, features: np.ndarray, targets: np.ndarray) -> None:
    """A random head would wreck the features before it had learned anything itself."""
    # Scaled so that it is sure of its training images, whatever penalty it was fitted with.
    scale = min(1 / calibration.fit(head(features), targets).temperature, 1e3)
    kernel, bias = head.kernel * scale, np.maximum(head.bias * scale, -1e4)
    model.class_head.set_weights([kernel, bias])
    if isinstance(model, SLA):
        model.joint_head.set_weights([w.repeat(len(model.transforms), -1) for w in (kernel, bias)])


def _savable(model: Classifier) -> Classifier:
    if not isinstance(model, _MultiLabel):
        return model
    return with_head(model.encoder, model.class_head.get_weights(), model.class_names)


class _MultiLabel(Supervised):
    """For training only. An image's label is the number of its set of classes."""

    def __init__(self, encoder: keras.Model, sets_sn: np.ndarray, **kwargs: Any) -> None:
        super().__init__(encoder, sets_sn.shape[1], **kwargs)
        self._sets_sn, self.label_count = sets_sn.astype(np.float32), len(sets_sn)

    def objective(
        self, images: Tensor, targets_bn: Tensor, training: bool
    ) -> tuple[Tensor, Logits]:
        logits_bn = ops.cast(self.class_head(self.encoder(images, training=training)), "float32")
        loss_bn = ops.binary_crossentropy(targets_bn, logits_bn, from_logits=True)
        return ops.sum(loss_bn, axis=1), {"accuracy": logits_bn}

    def targets(self, labels_b: Tensor) -> Tensor:
        return ops.take(self._sets_sn, labels_b, axis=0)


class _Joined:
    """Serves the images of several splits as one `Dataset` does, for training."""

    def __init__(self, parts: list[Dataset]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        self.targets = np.concatenate([part.labels for part in parts])

    def __len__(self) -> int:
        return len(self.targets)

    def windows(self, indices: np.ndarray, places: np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *self._parts[0].store.shape), np.uint8)
        for part, start in zip(self._parts, self._starts, strict=False):
            own = (start <= indices) & (indices < start + len(part))
            images[own] = part.windows(indices[own] - start, places[own])
        return images
