"""A run that learns masks, boxes or depth maps."""

import collections
import math
import pkgutil
from typing import Any, cast

import keras
import numpy as np
from sklearn.cluster import KMeans

from tf_ssl.augment.windows import Windows
from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.data import splits
from tf_ssl.data.annotations.examples import AnnotatedSet
from tf_ssl.data.annotations.objects import PLAIN
from tf_ssl.data.groups import ALONE, Groups
from tf_ssl.data.layouts import layout
from tf_ssl.data.sources import Decoded
from tf_ssl.methods.dense import detection
from tf_ssl.networks.feature_maps import backbone, maps_by_stride
from tf_ssl.runs.config import DenseConfig
from tf_ssl.tasks import defaults, initial_encoder, inputs
from tf_ssl.tasks.dense.evaluator import DenseEvaluator
from tf_ssl.tasks.task import Task

_ANCHORS, _IMAGES_FOR_ANCHORS = 9, 5000
_MOST_WATCHED, _MOST_CHOOSING = 50, 500  # images scored during the run


class Dense(Task[DenseConfig]):
    train: AnnotatedSet

    def choose_input(self, listed: inputs.Listed) -> bool:
        """A backbone takes any size. The cache holds only small squares, to find copies by."""
        size = min(max(listed.side, 16), 800 if self.devices.on_gpu else 320)
        config = self.config.with_defaults(image_size=size, keep_best=False, held_out=0.1)
        self.config = config.replace(framing="crop", decoded_side=64)
        return False  # one recipe serves every encoder

    def split(self) -> None:
        config = self.config
        self.splits = parts = _partition(self.data, config)
        if not (parts.validation or (parts.test and not config.keep_best)):
            raise UsageError(f"{self.data.name} has too few images to hold any out. Add some.")
        self.train = cast(AnnotatedSet, parts.train).on_canvas(config.image_size)
        self.scored = parts.test or parts.validation
        if self.train.classes and not cast(AnnotatedSet, self.scored).classes:
            raise UsageError("No held-out image has a box. Raise `held_out`, or add a val/ folder.")
        most = _MOST_CHOOSING if config.keep_best else _MOST_WATCHED
        self.watched = (parts.validation or parts.test).sample(most, seed=0)
        self.scored_on = parts.describe_scored(len(self.scored))
        self.config = config.replace(**self.train.examples.kind.settled)
        if config.method == "detection" and "anchors" not in config.given:
            self.config = self.config.with_defaults(anchors=_anchors(self.train, config.image_size))

    def choose_batch_size(self) -> int:
        """A few images hold many pixels, and short runs gain more from steps than from batches."""
        on_gpu, replicas = self.devices.on_gpu, self.devices.replicas
        usual = (8 * replicas if on_gpu else math.lcm(4, 2 * replicas)) * self.config.accumulate
        config = self.config.with_defaults(batch_size=usual)
        return defaults.batch_size(config, len(self.train), on_gpu, replicas)

    def with_recipe(self) -> DenseConfig:
        return defaults.dense(self.config)

    def model(self) -> Any:
        config = self.config
        options = config.method_settings.as_dict() | self.train.examples.kind.facts
        return pkgutil.resolve_name(config.entry.model)(
            _backbone(config, options.pop("output_stride", None)),
            image_size=config.image_size,
            windows=Windows.pick(config),
            seed=config.seed,
            **options,
        )

    def evaluator(self, model: Any) -> DenseEvaluator:
        return DenseEvaluator(self, model)


def _partition(data: Decoded, config: DenseConfig) -> splits.Splits:
    """Holds out whole groups, but none without which a class could not be learned."""
    paths = [name for images in data.splits.values() for name in images.names]
    classes = {name for name in data.class_names if not name.isdecimal()}  # 7/ may be a patient
    groups, notes = Groups(config.group_by, (), _not_groups(paths) | classes), []
    images = cast(AnnotatedSet, data.splits["train"])
    group_of = groups.of(images)
    count = len(np.unique(group_of))
    holds_out = "val" not in data.splits and (config.keep_best or "test" not in data.splits)
    needed = _sole_holders(images, group_of) if holds_out and count > 1 else []
    if groups.is_guess and 2 * len(needed) > count:
        groups, needed = Groups("none"), []
        notes.append(
            "Most subfolders have a class of their own, so they are not taken for groups. If they "
            "are, as with videos or patients, give `group_by=folder`."
        )
    parts = splits.partition(
        data,
        config.held_out,
        config.split_seed,
        groups,
        needs_validation=config.keep_best,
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


def _backbone(config: DenseConfig, output_stride: int | None) -> keras.Model:
    encoder = initial_encoder.make(config, any_size=True)
    try:
        model = backbone(encoder, output_stride)
    except ValueError as error:
        raise UsageError(
            f"Cannot take feature maps from {config.encoder}: {first_line(error)}."
        ) from error
    if (
        getattr(config.method_settings, "box_head", "") == "conv5"
        and max(maps_by_stride(model)) <= detection.STRIDE
    ):
        raise UsageError(
            f"`box_head=conv5` needs an encoder with a stage beyond stride {detection.STRIDE}, "
            "such as a ResNet-18 for images over 64 pixels. Leave it out."
        )
    keras.utils.set_random_seed(config.seed)
    model = keras.models.clone_model(model) if config.random_start else model
    model.trainable = not config.freeze
    return model


def _anchors(images: AnnotatedSet, image_size: int) -> tuple[float, ...]:
    """Returns the middles of clusters of the boxes' widths and heights, as the model sees them."""
    examples, found = images.examples, []
    for row in images.sample(_IMAGES_FOR_ANCHORS, seed=0).rows.tolist():
        truth, scale = examples.truth(row), image_size / max(examples.seen[row].size)
        found.append(scale * (truth[:, 2:4] - truth[:, :2])[truth[:, 5] == PLAIN])
    if not len(sizes := np.concatenate(found)):
        raise UsageError("Every image with a box is held out. Add more, or a val/ folder.")
    # Each shape counts once, so that a common class cannot take all anchors from a rare one.
    shapes = np.unique(np.round(8 * np.log(sizes.clip(2))) / 8, axis=0).astype(float)
    centres = KMeans(min(_ANCHORS, len(shapes)), random_state=0).fit(shapes).cluster_centers_
    return tuple(np.exp(centres[np.argsort(centres.sum(axis=1))]).round(1).ravel().tolist())
