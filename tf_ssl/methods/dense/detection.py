"""Faster R-CNN (Ren et al. 2015) on the features at stride 16.

Unlike in the paper, all classes share one box regressor, crops are bilinear, and the proposal loss
is the expectation over its sample of anchors. Shapes: B images, A anchors, R regions, C classes.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.augment.windows import Window
from tf_ssl.data.annotations.kind import IGNORED
from tf_ssl.losses import smooth_l1
from tf_ssl.methods.dense import boxes
from tf_ssl.methods.dense.base import DenseMethod
from tf_ssl.methods.table import DetectionSettings
from tf_ssl.networks import dense_heads
from tf_ssl.networks.feature_maps import maps_by_stride

STRIDE = 16
_ANCHORS_SAMPLED, _REGIONS, _OBJECT_REGIONS = 256, 128, 32  # for each image, in training
_LIGHT_SIDE, _LIGHT_WIDTH, _CONV5_SIDE = 7, 64, 14
_OFFSET_UNITS = (0.1, 0.1, 0.2, 0.2)  # of the box head
_LEAST_VISIBLE, _LEAST_SCORE = 0.3, 0.05


@keras.saving.register_keras_serializable("tf_ssl")
class Detection(DenseMethod):
    """Its targets are (left, top, right, bottom, class), [B, N, 5]: see `data.dense.targets`.

    Args:
        class_names: Of the objects.
        anchors: Width and height of each, in one flat list.
        box_head: "light", or "conv5" for the encoder's last stage.
        nms: The IoU above which the weaker of two boxes of a class is dropped.
        most_boxes: That an image can get. `DenseMethod` describes the others.
    """

    def __init__(
        self,
        encoder: keras.Model,
        class_names: Sequence[str],
        anchors: Sequence[float],
        box_head: str = DetectionSettings.box_head,
        nms: float = DetectionSettings.nms,
        most_boxes: int = 100,
        **kwargs: Any,
    ) -> None:
        maps = maps_by_stride(encoder)
        stride = max((each for each in maps if each <= STRIDE), default=min(maps))
        trunk = keras.Model(encoder.input, {f"stride_{stride}": maps[stride]}, name="trunk")
        super().__init__(encoder if box_head == "conv5" else trunk, **kwargs)
        self.trunk, self.stride, channels = trunk, stride, maps[stride].shape[-1]
        self.class_names, self.anchors = tuple(class_names), tuple(anchors)
        self.box_head, self.nms, self.most_boxes = box_head, nms, most_boxes
        self.supports_jit = False  # XLA has neither the crops nor the suppression

        self.proposal_network = dense_heads.proposal_network(channels, len(anchors) // 2)
        if box_head == "conv5":
            pooled = layers.GlobalAveragePooling2D()(maps[max(maps)])
            self.narrowing, self.side = layers.Identity(), _CONV5_SIDE
            self.region_network = keras.Model(maps[stride], pooled, name="conv5")
        else:
            self.narrowing, self.side = dense_heads.narrowing(channels, _LIGHT_WIDTH), _LIGHT_SIDE
            self.region_network = dense_heads.light_box_head(_LIGHT_SIDE, _LIGHT_WIDTH)
        small = keras.initializers.RandomNormal(stddev=0.01)
        self.last = layers.Dense(4 + 1 + len(class_names), kernel_initializer=small)
        self.last.build(self.region_network.output_shape)
        self.build((None, *self.image_shape))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.trunk(self.pixels(images), training=training)[f"stride_{self.stride}"]

    def objective(self, images: Tensor, targets: Tensor) -> Tensor:
        features = self(images, training=True)
        anchors, logits_ba, offsets_ba4 = self.rate_anchors(features, training=True)
        wanted = boxes.match(anchors, targets, low=0.3, high=0.7, takes_best=True)
        proposal_loss = _proposal_loss(anchors, logits_ba, offsets_ba4, wanted)

        proposals = self.propose(images, anchors, logits_ba, offsets_ba4)
        regions, wanted = self.sample(ops.concatenate([proposals, targets[..., :4]], 1), targets)
        logits_brc, offsets_br4 = self.rate_regions(features, regions, training=True)
        return proposal_loss + _region_loss(regions, logits_brc, offsets_br4, wanted)

    def answer(self, images: Tensor, size: tuple[Any, Any]) -> dict[str, Tensor]:
        features = self(images, training=False)
        regions = self.propose(images, *self.rate_anchors(features, training=False))
        logits_brc, offsets_br4 = self.rate_regions(features, regions, training=False)
        found = boxes.shifted(regions, offsets_br4 * _OFFSET_UNITS, images)
        scores = ops.where(boxes.area(found)[..., None] > 0, ops.softmax(logits_brc)[..., 1:], 0.0)
        found, scores, classes, count = boxes.suppressed(
            found, scores, self.nms, self.most_boxes, _LEAST_SCORE
        )
        found *= boxes.far_corner(*size) / boxes.far_corner(*ops.shape(images)[1:3])
        return {"boxes": found, "scores": scores, "classes": classes, "count": count}

    def rate_anchors(self, features: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the anchors, their logits for "an object", and their offsets to it."""
        outputs = ops.cast(self.proposal_network(features, training=training), "float32")
        outputs = ops.reshape(outputs, (ops.shape(features)[0], -1, 5))
        anchors = boxes.anchor_grid(features, self.stride, self.anchors)
        return anchors + ops.zeros_like(outputs[..., 1:]), outputs[..., 0], outputs[..., 1:]

    def propose(self, images: Tensor, anchors: Tensor, logits: Tensor, offsets: Tensor) -> Tensor:
        shifted = boxes.shifted(anchors, ops.stop_gradient(offsets), images)
        scores = ops.where(boxes.area(shifted) >= 1, ops.sigmoid(ops.stop_gradient(logits)), 0.0)
        proposals, *_ = boxes.suppressed(shifted, scores[..., None], 0.7, 3 * self.most_boxes, 0)
        return ops.stop_gradient(proposals)

    def sample(self, candidates: Tensor, targets: Tensor) -> tuple[Tensor, boxes.Match]:
        """Draws a quarter of the regions from the objects, if there are so many."""
        match = boxes.match(candidates, targets, low=0.5, high=0.5)
        match = match._replace(is_background=match.is_background & (boxes.area(candidates) > 0))
        draws = self.draws(candidates, candidates.shape[1], stream=1)
        objects, background = (ops.where(kind, 1 + draws, 0.0) for kind in match[:2])
        is_drawn = match.is_object & (objects >= ops.top_k(objects, _OBJECT_REGIONS)[0][:, -1:])
        _, places = ops.top_k(ops.where(is_drawn, 3.0, background), _REGIONS)
        drawn = (boxes.take(each, places) for each in match._replace(is_object=is_drawn))
        return boxes.take(candidates, places), boxes.Match(*drawn)

    def rate_regions(self, features: Tensor, regions: Tensor, training: bool) -> list[Tensor]:
        """Returns each region's logits, with the background first, and its offsets."""
        narrow = self.narrowing(features, training=training)
        crops = boxes.crops(narrow, regions, self.stride, self.side)
        outputs = ops.cast(self.last(self.region_network(crops, training=training)), "float32")
        outputs = ops.reshape(outputs, (*ops.shape(regions)[:2], outputs.shape[-1]))
        return [outputs[..., 4:], outputs[..., :4]]

    def annotated(self, images: Tensor, targets: Tensor) -> Tensor:
        return ops.max(images, axis=-1) > 0  # all but the black that fills up a batch

    def moved(self, targets: Tensor, window: Window) -> Tensor:
        """An object that the window cuts to a sliver is neither learned nor held against it."""
        whole, classes = window.of_boxes(targets[..., :4]), targets[..., 4]
        visible = boxes.clipped(whole, window.rows.size, window.columns.size)
        is_sliver = boxes.area(visible) < _LEAST_VISIBLE * boxes.area(whole)
        return ops.concatenate([visible, ops.where(is_sliver, IGNORED, classes)[..., None]], -1)

    def get_config(self) -> dict[str, Any]:
        own = {"box_head": self.box_head, "nms": self.nms, "most_boxes": self.most_boxes}
        lists = {"class_names": list(self.class_names), "anchors": list(self.anchors)}
        return {**super().get_config(), **own, **lists}


def _proposal_loss(anchors: Tensor, logits: Tensor, offsets: Tensor, wanted: boxes.Match) -> Tensor:
    """Weighs each anchor by its chance to be in a sample of 256, at most half of them objects."""

    def chances(is_kind: Tensor, room: Tensor | float) -> Tensor:
        is_kind = ops.cast(is_kind, "float32")
        return is_kind * room / ops.maximum(ops.sum(is_kind, axis=1, keepdims=True), room)

    objects = chances(wanted.is_object, _ANCHORS_SAMPLED / 2)
    room = _ANCHORS_SAMPLED - ops.sum(objects, axis=1, keepdims=True)
    misses = smooth_l1(offsets - boxes.offsets(anchors, wanted.boxes), 1 / 9)
    losses = objects * (ops.softplus(-logits) + misses)
    losses += chances(wanted.is_background, room) * ops.softplus(logits)
    return ops.sum(losses, axis=1) / _ANCHORS_SAMPLED


def _region_loss(regions: Tensor, logits: Tensor, offsets: Tensor, wanted: boxes.Match) -> Tensor:
    classes = ops.where(wanted.is_object, wanted.classes + 1, 0)
    errors = offsets - boxes.offsets(regions, wanted.boxes) / _OFFSET_UNITS
    losses = ops.sparse_categorical_crossentropy(classes, logits, from_logits=True)
    losses += smooth_l1(ops.where(wanted.is_object[..., None], errors, 0.0), 1.0)
    return ops.mean(ops.where(wanted.is_object | wanted.is_background, losses, 0.0), axis=1)
