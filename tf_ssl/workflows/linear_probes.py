"""The protocols that leave the encoder as it is: logistic regression and linear evaluation."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ssl.data import splits
from tf_ssl.evaluation import linear, logistic
from tf_ssl.tasks import building
from tf_ssl.workflows.candidates import Candidate, FrozenEncoder
from tf_ssl.workflows.labels import LabeledSplits
from tf_ssl.workflows.protocol_settings import EvaluateConfig

_LINEAR_RATES = (0.4, 0.3, 0.2, 0.1, 0.05)
_LINEAR_EPOCHS, _LINEAR_BATCH, _FEWEST_LINEAR_STEPS = 80, 1024, 2000
_PIXELS_PER_BATCH = 2**19


def logistic_head(encoder: FrozenEncoder, labels: LabeledSplits) -> tuple[logistic.Head, float]:
    """Returns the head and its penalty. Images that are scored take no part in choosing that."""
    classes, train, tuning = len(labels.class_names), labels.train, labels.validation
    features = encoder.features(train)
    if labels.test is labels.validation:
        train, tuning = splits.hold_out(train, 0.3, labels.seed)
    penalty = 0.1 * float(features.var(axis=0).mean()) or 1.0  # if there is nothing to tune on
    if tuning:
        # Among a few dozen images accuracy is mostly luck, and the likelihood much less so.
        first = 0 if len(tuning) >= 500 else 1
        tuning_features = encoder.features(tuning)
        penalty = logistic.choose_penalty(
            encoder.features(train),
            labels.targets(train),
            classes,
            merit=lambda head: labels.merit(head(tuning_features), tuning)[first:],
            balanced=labels.is_balanced,
        )
    return logistic.fit(
        features, labels.targets(labels.train), classes, penalty, labels.is_balanced
    ), penalty


def logistic_regression(
    encoder: FrozenEncoder, labels: LabeledSplits, refit: bool = False
) -> Candidate:
    head, penalty = logistic_head(encoder, labels)
    result = Candidate.linear(encoder, head, labels, penalty=penalty)
    if not refit:
        return result
    both = [labels.train, labels.validation]
    features = np.concatenate([encoder.features(part) for part in both])
    targets = np.concatenate([labels.targets(part) for part in both])
    head = logistic.fit(features, targets, len(labels.class_names), penalty, labels.is_balanced)
    return Candidate.linear(encoder, head, labels, penalty=penalty)._replace(
        validation_logits=result.validation_logits, trained_on=both
    )


def linear_evaluation(
    encoder: FrozenEncoder, labels: LabeledSplits, config: EvaluateConfig
) -> Candidate:
    count = len(labels.train)
    batch_size = min(config.batch_size or _LINEAR_BATCH, count)
    rates, per_epoch = config.learning_rates or _LINEAR_RATES, count // batch_size
    lengths = [math.ceil(epochs * per_epoch) for epochs in config.epochs] or [
        config.steps or max(_LINEAR_EPOCHS * per_epoch, _FEWEST_LINEAR_STEPS)
    ]
    validation = encoder.features(labels.validation)
    shape = (validation.shape[1], len(labels.class_names))
    candidates: list[tuple[logistic.Head, dict[str, Any]]] = []
    for steps in lengths:
        batches = _augmented_features(encoder, labels, batch_size, config.views, config.crop_area)
        peaks = [rate * batch_size / 256 for rate in rates]
        heads = linear.fit(
            batches, shape, steps, peaks, labels.balance.weights if labels.balance else None
        )
        candidates += (
            (head, {"learning_rate": rate, "steps": steps, "batch_size": batch_size})
            for head, rate in zip(heads, rates, strict=True)
        )
    head, chosen = max(
        candidates, key=lambda each: labels.merit(each[0](validation), labels.validation)
    )
    return Candidate.linear(encoder, head, labels, **chosen)


def _augmented_features(
    encoder: FrozenEncoder,
    labels: LabeledSplits,
    batch_size: int,
    views: int,
    crop_area: float | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches without end. With `views`, epochs share the features of that many passes."""
    images, targets = encoder.view(labels.train), labels.targets(labels.train)
    augment, rng = building.augment(encoder.config(crop_area)), np.random.default_rng(labels.seed)
    encode = tf.function(
        lambda pixels, draws: encoder.model(augment(pixels, draws), training=False),
        autograph=False,
        reduce_retracing=True,
    )

    def features(rows: np.ndarray) -> np.ndarray:
        parts = np.array_split(
            rows, math.ceil(len(rows) * images.store.side**2 / _PIXELS_PER_BATCH)
        )
        return np.concatenate(
            [
                encode(
                    images.windows(part, rng.random(len(part))),
                    rng.random((len(part), augment.draws_per_image), np.float32),
                )
                for part in parts
                if len(part)
            ]
        )

    kept = [features(np.arange(len(images))) for _ in range(views)]
    for epoch in itertools.count():
        order = rng.permutation(len(images))[: len(images) // batch_size * batch_size]
        for rows in order.reshape(-1, batch_size):
            yield kept[epoch % views][rows] if views else features(rows), targets[rows]
