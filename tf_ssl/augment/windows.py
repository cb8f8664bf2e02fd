"""Zooms, shifts and mirrors images together with their masks, depth maps or boxes."""

import math
from typing import Any, NamedTuple, Self

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment import color
from tf_ssl.augment.settings import WindowSettings
from tf_ssl.augment.spatial import filtered, positions


class Span(NamedTuple):
    """Where a window lies along one axis: its edge `u` shows the source at `start + step * u`."""

    start: Tensor  # [B, 1]
    step: Tensor  # [B, 1]; negative for a mirrored window
    size: int

    @property
    def centres(self) -> Tensor:
        return self.start + self.step * (positions(self.size) + 0.5)

    def covers(self, side: int) -> Tensor:
        return ops.logical_and(self.centres >= 0, self.centres < side)


class Window(NamedTuple):
    """One window on each image of a batch."""

    rows: Span
    columns: Span

    @property
    def zoom(self) -> Tensor:
        return 1 / self.rows.step[:, 0]

    def of_images(self, images_bchw: Tensor) -> Tensor:
        """Interpolates bilinearly. What lies outside the image is black."""

        def weights(span: Span, side: int) -> Tensor:
            # A shrinking window widens the filter, or it would alias.
            width = ops.maximum(ops.abs(span.step), 1.0)[..., None]
            tent = ops.relu(1 - ops.abs(positions(side) + 0.5 - span.centres[..., None]) / width)
            inside = ops.cast(span.covers(side), "float32")[..., None]
            return inside * tent / ops.maximum(ops.sum(tent, axis=-1, keepdims=True), 1e-6)

        return filtered(images_bchw, *map(weights, self, images_bchw.shape[2:]))

    def of_maps(self, maps_bhw: Tensor, outside: float) -> Tensor:
        """Takes the nearest value, since a blend of two labels or depths is neither."""
        for axis, span in ((1, self.rows), (2, self.columns)):
            side = maps_bhw.shape[axis]
            nearest = ops.cast(ops.clip(ops.floor(span.centres), 0, side - 1), "int32")
            taken = ops.take_along_axis(maps_bhw, ops.expand_dims(nearest, 3 - axis), axis)
            maps_bhw = ops.where(ops.expand_dims(span.covers(side), 3 - axis), taken, outside)
        return maps_bhw

    def of_boxes(self, corners_bn4: Tensor) -> Tensor:
        """Moves (left, top, right, bottom), which may then reach beyond the window."""
        x, y = (
            (corners_bn4[..., i::2] - span.start[..., None]) / span.step[..., None]
            for i, span in enumerate((self.columns, self.rows))
        )
        return ops.stack([pick(each, -1) for pick in (ops.min, ops.max) for each in (x, y)], -1)


@keras.saving.register_keras_serializable("tf_ssl")
class Windows(WindowSettings):
    """Turns a row of uniform draws for each image into its window, and its colours."""

    draws_per_image = 12

    def draw(self, draws: Tensor, wanted_bhw: Tensor) -> Window:
        """Places the windows over the rectangle in which `wanted_bhw` has its true pixels."""
        low, high = map(math.log, self.zoom)
        step = ops.exp(-(low + (high - low) * draws[:, :1]))
        sizes = self.crop_size or wanted_bhw.shape[1:]
        height, width = (sizes, sizes) if isinstance(sizes, int) else sizes

        def start(is_wanted: Tensor, size: int, draw: Tensor) -> Tensor:
            first, spare = (
                ops.cast(ops.argmax(ops.cast(each, "int32"), axis=1), "float32")[:, None]
                for each in (is_wanted, ops.flip(is_wanted, 1))
            )
            return ops.round(first + draw * (is_wanted.shape[1] - spare - first - size * step))

        top = start(ops.any(wanted_bhw, axis=2), height, draws[:, 1:2])
        left = start(ops.any(wanted_bhw, axis=1), width, draws[:, 2:3])
        mirrors = ops.cast(draws[:, 3:4] < self.flip, "float32")
        columns = Span(left + mirrors * width * step, step * (1 - 2 * mirrors), width)
        return Window(Span(top, step, height), columns)

    def show(self, images: Tensor, window: Window, draws: Tensor) -> Tensor:
        """Returns what `window` shows of float32 pixels 0-255, in changed colours."""
        shown = window.of_images(ops.transpose(images, (0, 3, 1, 2)))
        if self.color_jitter:
            amounts = self.color_jitter * (2 * draws[:, 4:8] - 1) * (0.4, 0.4, 0.2, 0.1)
            shown = 255 * color.jitter(shown / 255, amounts, ops.argsort(draws[:, 8:12]))
        return ops.transpose(shown, (0, 2, 3, 1))

    def get_config(self) -> dict[str, Any]:
        return self.as_dict()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
