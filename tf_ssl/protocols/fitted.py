"""A classifier that a protocol has made, and how it is kept with the run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.evaluation import calibration
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.baselines import Supervised
from tf_ssl.methods.classifier import Classifier
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.task import Task
from tf_ssl.runs import export, finished
from tf_ssl.runs.finished import Card, Run
from tf_ssl.runs.taught import taught_to


class Fitted(NamedTuple):
    backbone: Backbone
    model: Callable[[], Classifier]
    head: str
    logits: Callable[[ImageSet], np.ndarray]
    validation_logits: np.ndarray  # from before any refit on those images
    trained_on: list[ImageSet]
    chosen: dict[str, Any]  # the settings


def on_frozen(backbone: Backbone, head: Head, task: Task, chosen: dict[str, Any]) -> Fitted:
    def model() -> Classifier:
        made = Supervised(backbone.encoder, len(task.class_names), class_names=task.class_names)
        made.class_head.set_weights(list(head))
        return made

    def logits(images: ImageSet) -> np.ndarray:
        return head(backbone.features(images))

    return Fitted(
        backbone, model, "accuracy", logits, logits(task.validation), [task.train], chosen
    )


def keep(
    fitted: Fitted, task: Task, run: Run, protocol: str, description: str
) -> tuple[Path | None, Card]:
    """Calibrates `fitted`, and saves it under the run's `classifiers/` if that can be written."""
    values = {**fitted.backbone.values, "padding": fitted.backbone.padding}
    values |= vars(task.data.ranges)
    card = Card(
        description=description,
        class_names=task.class_names,
        is_multi_label=task.is_multi_label,
        head=fitted.head,
        calibration={
            fitted.head: calibration.fit(fitted.validation_logits, task.targets(task.validation))
        },
        data=finished.lasting_name(task.data.name),
        # A trial should not quietly displace a classifier that was trained or chosen for the job.
        is_default=protocol == "compare" or not run.has_chosen_classifier,
        input={name: values[name] for name in finished.INPUT_SETTINGS},
    )
    taught = taught_to(run.encoder_file) | taught_to(values["encoder"])
    for images in fitted.trained_on:
        taught |= task.parts.record(images) | TrainedOn(fitted.backbone.view(images).digests)
    folder = export.add_classifier(fitted.model(), card, taught, run.path, protocol)
    return folder, card
