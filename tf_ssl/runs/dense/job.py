"""A run that learns masks, boxes or depth maps."""

import collections
import pkgutil
from typing import Any, cast

import keras
import numpy as np
from sklearn.cluster import KMeans

from tf_ssl.augment.windows import Windows
from tf_ssl.data import layout, splits
from tf_ssl.data.dense.examples import AnnotatedSet
from tf_ssl.data.dense.objects import PLAIN
from tf_ssl.data.groups import ALONE, Groups
from tf_ssl.data.sources import Decoded
from tf_ssl.errors import UsageError, first_line
from tf_ssl.methods.dense import detection
from tf_ssl.methods.table import TASKS
from tf_ssl.networks.backbone import backbone, maps_by_stride
from tf_ssl.runs import defaults, starts
from tf_ssl.runs.defaults import Values
from tf_ssl.runs.dense.judge import DenseJudge

_HELD_OUT = 0.1
_ANCHORS, _IMAGES_FOR_ANCHORS = 9, 5000


class Dense:
    """A `Job`."""

    def __init__(self, data: Decoded, values: Values) -> None:
        self.settled: dict[str, Any] = {"held_out": values.get("held_out", _HELD_OUT)}
        self.parts = parts = _partition(data, {**values, **self.settled})
        if not (parts.validation or (parts.test and not values["keep_best"])):
            raise UsageError(f"{data.name} has too few images to hold any out. Add some.")
        self.train = cast(AnnotatedSet, parts.train).on_canvas(values["image_size"])
        self.scored = parts.test or parts.validation
        if self.train.classes and not cast(AnnotatedSet, self.scored).classes:
            raise UsageError("No held-out image has a box. Raise --held_out, or add a val/ folder.")
        self.scored_on = parts.describe_scored(len(self.scored))
        self._class_names = data.class_names
        self.settled |= self.train.examples.kind.settled
        if values["method"] == "detection":
            self.settled["anchors"] = values.get("anchors") or _anchors(self.train, values)

    def defaults(self, values: Values, on_gpu: bool, is_trained: bool) -> dict[str, Any]:
        return defaults.dense(values)

    def model(self, values: Values) -> Any:
        entry = TASKS[values["method"]]
        options = vars(entry.settings.pick(values)) | self.train.examples.kind.facts
        return pkgutil.resolve_name(entry.model)(
            _backbone(values, options.pop("output_stride", None)),
            image_size=values["image_size"],
            windows=Windows.pick(values),
            seed=values["seed"],
            **options,
        )

    def judge(self, model: Any, values: Values) -> DenseJudge:
        return DenseJudge(model, self.train, self.parts, self._class_names, values)


def _partition(data: Decoded, values: Values) -> splits.Parts:
    """Holds out whole groups, but none without which a class could not be learned."""
    paths = [name for images in data.splits.values() for name in images.names]
    classes = {name for name in data.class_names if not name.isdecimal()}  # 7/ may be a patient
    groups, notes = Groups(values["group_by"], (), _not_groups(paths) | classes), []
    images = cast(AnnotatedSet, data.splits["train"])
    group_of = groups.of(images)
    count = len(np.unique(group_of))
    holds_out = "val" not in data.splits and (values["keep_best"] or "test" not in data.splits)
    needed = _sole_holders(images, group_of) if holds_out and count > 1 else []
    if groups.is_guess and 2 * len(needed) > count:
        groups, needed = Groups("none"), []
        notes.append(
            "Most subfolders have a class of their own, so they are not taken for groups. If they "
            "are, as with videos or patients, give --group_by=folder."
        )
    parts = splits.partition(
        data,
        values["held_out"],
        values["split_seed"],
        groups,
        needs_validation=values["keep_best"],
        fixed=np.isin(group_of, needed if len(needed) < count else []),
    )
    return parts._replace(notes=notes + parts.notes)


def _not_groups(paths: list[str]) -> set[str]:
    """Returns the folders that say nothing of which images belong together."""
    every = [set(path.split("/")[:-1]) for path in paths]
    roles = {each for each in set().union(*every) if not layout.parse(each)[1]}
    return roles | set(layout.split_folders(paths, "The folder")) | set.intersection(*every)


def _sole_holders(images: AnnotatedSet, group_of: np.ndarray) -> list[int]:
    """Returns the groups that hold every image of some class."""
    holders = collections.defaultdict(set)
    for labels, group in zip(images.labels_of_each, group_of.tolist(), strict=True):
        for label in labels:
            holders[label].add(group)
    return sorted({min(each) for each in holders.values() if len(each) == 1} - {ALONE})


def _backbone(values: Values, output_stride: int | None) -> keras.Model:
    encoder = starts.encoder(values, any_size=True)
    try:
        model = backbone(encoder, output_stride)
    except ValueError as error:
        raise UsageError(
            f"Cannot take feature maps from {values['encoder']}: {first_line(error)}."
        ) from error
    if values.get("box_head") == "conv5" and max(maps_by_stride(model)) <= detection.STRIDE:
        raise UsageError(
            f"--box_head=conv5 needs an encoder with a stage beyond stride {detection.STRIDE}, "
            "such as a ResNet-18 for images over 64 pixels. Leave it out."
        )
    keras.utils.set_random_seed(values["seed"])
    model = keras.models.clone_model(model) if values["random_start"] else model
    model.trainable = not values["freeze"]
    return model


def _anchors(images: AnnotatedSet, values: Values) -> tuple[float, ...]:
    """Returns the middles of clusters of the boxes' widths and heights, as the model sees them."""
    examples, found = images.examples, []
    for row in images.sample(_IMAGES_FOR_ANCHORS, seed=0).rows.tolist():
        truth, scale = examples.truth(row), values["image_size"] / max(examples.seen[row].size)
        found.append(scale * (truth[:, 2:4] - truth[:, :2])[truth[:, 5] == PLAIN])
    if not len(sizes := np.concatenate(found)):
        raise UsageError("Every image with a box is held out. Add more, or a val/ folder.")
    # Each shape counts once, so that a common class cannot take all anchors from a rare one.
    shapes = np.unique(np.round(8 * np.log(sizes.clip(2))) / 8, axis=0).astype(float)
    centres = KMeans(min(_ANCHORS, len(shapes)), random_state=0).fit(shapes).cluster_centers_
    return tuple(np.exp(centres[np.argsort(centres.sum(axis=1))]).round(1).ravel().tolist())
