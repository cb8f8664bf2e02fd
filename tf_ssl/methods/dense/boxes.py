"""Faster R-CNN's work on boxes: anchors, matching, crops and suppression.

A box is (left, top, right, bottom) in pixels. Shapes: B images, N true boxes, R candidates.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from keras import KerasTensor as Tensor
from keras import ops
from keras.utils import bounding_boxes

from tf_ssl.augment.spatial import linear_weights, positions
from tf_ssl.data.annotations.kind import IGNORED

_FORMAT = "xyxy"
_MOST_GROWTH = math.log(1000 / 16)  # keeps a new network's boxes finite


class Match(NamedTuple):
    """What each candidate should be: [B, R], and [B, R, 4]."""

    is_object: Tensor
    is_background: Tensor
    classes: Tensor
    boxes: Tensor


def anchor_grid(features: Tensor, stride: int, sizes: Sequence[float]) -> Tensor:
    """Returns each (width, height) of `sizes` around each feature's pixel: [H * W * A, 4]."""
    _, height, width, _ = ops.shape(features)
    x, y = ops.meshgrid(stride * positions(width) + 0.5, stride * positions(height) + 0.5)
    halves = np.reshape(sizes, (-1, 2)).astype(np.float32) / 2
    centres = ops.stack([x, y, x, y], axis=-1)[:, :, None]
    return ops.reshape(centres + np.hstack([-halves, halves]), (-1, 4))


def match(
    candidates_br4: Tensor, targets_bn5: Tensor, low: float, high: float, takes_best: bool = False
) -> Match:
    """An IoU of `high` makes an object, and one below `low` background.

    With `takes_best`, so does being a true box's best candidate. A candidate that lies mostly in an
    ignored box is no background.
    """
    truths_bn4, classes_bn = targets_bn5[..., :4], ops.cast(targets_bn5[..., 4], "int32")
    ious_brn = bounding_boxes.compute_iou(candidates_br4, truths_bn4, _FORMAT)
    own, theirs = area(candidates_br4)[:, :, None], area(truths_bn4)[:, None]
    is_within = ious_brn * (own + theirs) / (1 + ious_brn) > own / 2
    is_ignored = ops.any(is_within & ops.equal(classes_bn, IGNORED)[:, None], axis=2)

    ious_brn = ops.where(classes_bn[:, None] >= 0, ious_brn, 0.0)
    if takes_best:
        is_best = ops.equal(ious_brn, ops.max(ious_brn, axis=1, keepdims=True)) & (ious_brn > 0)
        ious_brn += ops.cast(is_best, "float32")
    best, nearest = ops.max(ious_brn, axis=2), ops.argmax(ious_brn, axis=2)
    return Match(
        best >= high,
        (best < low) & ~is_ignored,
        take(classes_bn, nearest),
        take(truths_bn4, nearest),
    )


def offsets(candidates: Tensor, boxes: Tensor) -> Tensor:
    """Returns `(dy / h, dx / w, log(h' / h), log(w' / w))` from each candidate to its box."""
    return bounding_boxes.encode_box_to_deltas(candidates, boxes, _FORMAT, _FORMAT)


def shifted(candidates: Tensor, offsets: Tensor, images: Tensor) -> Tensor:
    """Undoes `offsets`, and cuts the boxes to the images."""
    offsets = ops.minimum(offsets, _MOST_GROWTH)
    boxes = bounding_boxes.decode_deltas_to_boxes(candidates, offsets, _FORMAT, _FORMAT)
    return clipped(boxes, *ops.shape(images)[1:3])


def clipped(boxes: Tensor, height: Tensor | int, width: Tensor | int) -> Tensor:
    return ops.minimum(ops.relu(boxes), far_corner(height, width))


def far_corner(height: Tensor | int, width: Tensor | int) -> Tensor:
    return ops.cast(ops.stack([width, height, width, height]), "float32")


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def take(rows_bn: Tensor, places_br: Tensor) -> Tensor:
    return tf.gather(rows_bn, places_br, batch_dims=1)


def suppressed(
    boxes_br4: Tensor, scores_brc: Tensor, iou: float, most: int, least_score: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the best boxes, their scores and classes, padded with zeros, and their number."""
    boxes, scores, classes, count = tf.image.combined_non_max_suppression(
        boxes_br4[:, :, None], scores_brc, most, most, iou, least_score, clip_boxes=False
    )
    return boxes, scores, ops.cast(classes, "int32"), count


def crops(features: Tensor, boxes_br4: Tensor, stride: int, side: int) -> Tensor:
    """Samples the middles of `side` x `side` cells of each box: [B * R, side, side, C]."""
    # With a rim, samples between the outermost features and the image's edge still see them.
    features = ops.pad(ops.cast(features, "float32"), [(0, 0), (1, 1), (1, 1), (0, 0)])
    batch, height, width, channels = ops.shape(features)
    count, (first, last) = ops.shape(boxes_br4)[1], ops.split(boxes_br4, 2, axis=2)
    middles = ((np.arange(side, dtype=np.float32) + 0.5) / side)[:, None]
    places_brs2 = (first[:, :, None] + middles * (last - first)[:, :, None] - 0.5) / stride + 1
    ends = ops.concatenate([places_brs2[:, :, 0], places_brs2[:, :, -1]], axis=2)
    shares = ops.take(ends / far_corner(height - 1, width - 1), [1, 0, 3, 2], axis=2)
    owners = ops.repeat(ops.arange(batch), count)

    def gradient(upstream: Tensor) -> Tensor:
        """In TensorFlow's own, threads race where boxes overlap, so no run could be repeated."""
        columns = linear_weights(places_brs2[..., :1], width)
        rows = linear_weights(places_brs2[..., 1:], height)
        upstream = ops.reshape(upstream, (batch, count, side, side, channels))
        across = ops.einsum("brxw,bryxc->brywc", columns, upstream)
        return ops.einsum("bryh,brywc->bhwc", rows, across)

    def sample(maps: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        flat = ops.reshape(shares, (-1, 4))
        return tf.image.crop_and_resize(maps, flat, owners, (side, side)), gradient

    return tf.custom_gradient(sample)(features)
