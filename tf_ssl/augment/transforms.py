"""Applies SLA's fixed transforms, with stock operations that a plain Keras model can hold.

Shapes: B images, M transforms.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment import transform_sets
from tf_ssl.core.errors import UsageError

Transform = str | Callable[[Tensor], Tensor]
Shape = tuple[int, int, int]


def listed(transforms: str | Sequence[Transform]) -> list[Transform]:
    """Returns the members of a named set, or of a list."""
    return list(transform_sets.members(transforms) if isinstance(transforms, str) else transforms)


def apply(transform: Transform, images: Tensor) -> Tensor:
    """Returns [B, H, W, C] images under one transform.

    >>> apply("90", np.array([[1, 2], [3, 4]])[None, :, :, None]).numpy()[0, :, :, 0]
    array([[2, 4],
           [1, 3]])
    """
    if not isinstance(transform, str):
        return ops.cast(transform(images), "float32")
    turns, channels, of_sound = transform_sets.parse(transform)
    if of_sound == "reversed":
        return ops.flip(images, 2)
    if of_sound:
        rows = max(images.shape[1] // 8, 1)
        kept, gap = (
            (images[:, rows:], (0, rows))
            if of_sound == "higher"
            else (images[:, :-rows], (rows, 0))
        )
        return ops.pad(kept, [(0, 0), gap, (0, 0), (0, 0)])
    if turns % 2:
        images = ops.transpose(images, (0, 2, 1, 3))
    for axis in ([], [1], [1, 2], [2])[turns]:
        images = ops.flip(images, axis)
    if channels != (0, 1, 2):
        # More channels are reordered three at a time.
        order = sorted(range(images.shape[-1]), key=lambda c: (c // 3, channels.index(c % 3)))
        images = ops.stack([images[..., channel] for channel in order], axis=-1)
    return images


def expand(images: Tensor, transforms: Sequence[Transform], shape: Shape) -> Tensor:
    """Returns [B * M, H, W, C], in which row `b * M + j` is transform j of image b."""
    if any(
        given not in (None, wanted) for given, wanted in zip(images.shape[1:], shape, strict=True)
    ):
        raise ValueError(
            f"The model was built for images of shape {shape}. Received: {images.shape[1:]}. "
            "Resize them, or give the model `augment=tf_ssl.Augment(size)`."
        )
    count = ops.shape(images)[0]
    rows = -1 if count is None else count * len(transforms)  # a wrong size must not make more rows
    return ops.reshape(ops.stack([apply(t, images) for t in transforms], axis=1), (rows, *shape))


def features(
    encoder: keras.Model,
    images: Tensor,
    transforms: Sequence[Transform],
    shape: Shape,
    training: bool,
) -> Tensor:
    """Returns [B, M, D], in one pass: batch statistics must not give the transform away."""
    rows = encoder(expand(images, transforms, shape), training=training)
    return ops.reshape(rows, (-1, len(transforms), rows.shape[-1]))


def checked(transforms: Sequence[Transform], shape: Shape) -> list[Transform]:
    """Refuses transforms that do not fit `shape`; turns functions into savable models."""
    for transform in transforms:
        if isinstance(transform, str):
            _check_fits(transform, shape)
    noise = np.random.default_rng(0).integers(0, 256, (1, *shape)).astype(np.float32)
    results = [ops.convert_to_numpy(apply(t, ops.convert_to_tensor(noise))) for t in transforms]
    if any(result.shape != noise.shape for result in results):
        shapes = [result.shape[1:] for result in results]
        raise ValueError(f"Each transform must keep the shape {shape}. Received: {shapes}.")
    if not results or not np.allclose(results[0], noise, atol=1):
        raise ValueError("The first of `transforms` must leave images as they are. Put '0' first.")
    return [t if isinstance(t, str | keras.Layer) else _as_model(t, shape) for t in transforms]


def repeats(transforms: Sequence[Transform], images: np.ndarray) -> list[int]:
    """Returns the indices of transforms that do to all of `images` what an earlier one does."""
    pixels = ops.cast(images, "float32")
    results = [ops.convert_to_numpy(apply(transform, pixels)) for transform in transforms]

    def same(first: np.ndarray, second: np.ndarray) -> bool:
        return bool(np.abs(first - second).max() <= 2)  # JPEG can tint gray by a level or two

    return [j for j, result in enumerate(results) if any(same(result, r) for r in results[:j])]


def _check_fits(text: str, shape: Shape) -> None:
    turns, channels, _ = transform_sets.parse(text)
    if turns % 2 and shape[0] != shape[1]:
        raise UsageError(
            f"Quarter turns need square images. Received: images of shape {shape}. Crop or resize "
            "them so that height equals width, or use `transforms=rotation2`."
        )
    if channels != (0, 1, 2) and shape[2] == 1:
        raise UsageError("Colour orders need RGB images. Use other `transforms` on one channel.")


def _as_model(function: Callable[[Tensor], Tensor], shape: Shape) -> keras.Model:
    pixels = keras.Input(shape, dtype="float32")
    return keras.Model(pixels, keras.layers.Identity(dtype="float32")(function(pixels)))
