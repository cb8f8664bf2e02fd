"""Trains briefly with one policy after another, and scores each in the same way."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_ssl.augment.views import View
from tf_ssl.core.messages import log
from tf_ssl.data import splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.evaluation import scoring
from tf_ssl.evaluation.inference import Batched
from tf_ssl.tasks import defaults
from tf_ssl.tasks import steps as training
from tf_ssl.tasks.pretraining import Pretraining
from tf_ssl.workflows.search.policies import Policy

Scores = dict[str, float]

FEWEST_LABELS = 20
_MOST_LABELS, _MOST_IMAGES = 3000, 1000
# Changes that leave the content of any kind of image as it is, so that they favour no policy.
_NEUTRAL: Policy = {"crop_area": 0.6, "flip": 0, "brightness": 0.1, "contrast": 0.1}
_NEUTRAL |= {"saturation": 0, "hue": 0, "gray": 0, "blur": 0, "solarize": 0}
_NEUTRAL |= {"channel_gain": 0, "channel_dropout": 0}


class Trials:
    """Only training images take part, so that a later run's own scores stay honest."""

    def __init__(self, task: Pretraining) -> None:
        self._task, seed, parts = task, task.config.seed, task.splits
        labeled = parts.train.labeled().sample(_MOST_LABELS, seed)
        self._halves = _halves(labeled, parts.groups, seed)
        self.has_labels = 2 * len(self._halves[1]) >= FEWEST_LABELS
        size, images = task.config.shape[:2], task.train
        sample = images.sample(_MOST_IMAGES, seed)
        view = View(size, seed=seed, **_NEUTRAL | defaults.for_sound(task.config))
        self._views = np.concatenate([*scoring.views_of(sample, view)])

    def run(self, policy: Policy, steps: int, goes_on: Callable[[Scores], bool]) -> Scores | None:
        """Returns the final scores; or None, if `goes_on` turns down those at half time."""
        keras.backend.clear_session()
        gc.collect()  # the graph of the last trial
        task = copy.copy(self._task)
        task.config = config = task.config.replace(**policy)
        model = training.new_model(task.model, config, task.devices)
        encode = Batched(model.encoder, config)

        def at_half_time(batch: int, logs: Any) -> None:
            if batch + 1 == steps // 2:
                model.stop_training = not goes_on(self._scores(encode))

        training.compile(model, config, task.devices, steps)
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=at_half_time)
        training.fit(model, config, task.train, steps, [watch])
        return None if model.stop_training else self._scores(encode)

    def _scores(self, encode: Batched) -> Scores:
        scores = {"rank": scoring.collapse_metrics(encode(self._views))["rank"]}
        if self.has_labels:
            ways = (self._halves, self._halves[::-1])  # each half is scored against the other
            hits = [scoring.with_labels(encode, *way).per_image for way in ways]
            scores["labels"] = float(np.concatenate(hits).mean())
        return scores


def _halves(labeled: Dataset, groups: Groups, seed: int) -> tuple[Dataset, Dataset]:
    if not labeled:
        return labeled, labeled
    by_group = splits.hold_out(labeled, 0.5, seed, groups.of(labeled))
    by_image = splits.hold_out(labeled, 0.5, seed)
    if 2 * len(by_group[1]) < FEWEST_LABELS <= 2 * len(by_image[1]):
        log.info("The classes have too few groups to halve, so trials are scored within groups.")
        return by_image
    return by_group
