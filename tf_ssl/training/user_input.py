"""Brings what users pass to `fit` and `evaluate` into one form.

That form is a dataset of `(images,)` or `(images, labels)`: numeric, [B, H, W, C], and with B a
multiple of the number of replicas.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Marks an image that only evens out a batch; it has no class and counts towards no score.
PADDING_LABEL = -1
_NOT_ONE_HOT = "A row of labels must be one-hot: a single 1, and otherwise 0."


def is_dataset(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset)


def as_dataset(x: tf.data.Dataset | keras.utils.PyDataset) -> tf.data.Dataset:
    """Reads a `PyDataset` by number, since an iterator such as `flow_from_directory` never ends."""
    if isinstance(x, tf.data.Dataset):
        return x
    count = x.num_batches

    def batch(number: int) -> Any:
        parts = x[number]
        return keras.tree.map_structure(np.array, tuple(parts) if type(parts) is list else parts)

    def one_epoch() -> Iterator[Any]:
        x.on_epoch_begin()
        for number in itertools.count() if count is None else range(count):
            parts = batch(number)
            if number + 1 == count:  # first, as nothing need ask for more after the last batch
                x.on_epoch_end()
            yield parts

    signature = keras.tree.map_structure(
        lambda part: tf.TensorSpec((None, *part.shape[1:]), tf.as_dtype(part.dtype)), batch(0)
    )
    dataset = tf.data.Dataset.from_generator(one_epoch, output_signature=signature)
    length = tf.data.INFINITE_CARDINALITY if count is None else count
    return dataset.apply(tf.data.experimental.assert_cardinality(length)).prefetch(2)


def arrays(x: Any, y: Any, needs_labels: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the images, and the labels if they are needed."""
    # NumPy would read any other object with `__getitem__` to its end, which it may not have.
    images = np.asarray(x if hasattr(x, "__array__") or isinstance(x, list | tuple) else None)
    if images.ndim not in (3, 4) or images.dtype.kind not in "uif" or len(images) == 0:
        raise ValueError(
            "Expected a tf.data.Dataset, a PyDataset, or an array of images [N, H, W, C]. "
            f"Received: {type(x).__name__} of shape {images.shape} and type {images.dtype}."
        )
    if not needs_labels:
        return images, None
    if y is None or len(y) != len(images):
        received = "none" if y is None else len(y)
        raise ValueError(f"Expected {len(images)} labels, one per image. Received: {received}.")
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] > 1:  # episodes are drawn before any graph runs
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise ValueError(_NOT_ONE_HOT)
        labels = labels.argmax(axis=1)
    return images, labels


def standardize(
    dataset: tf.data.Dataset, num_classes: int | None, batch_size: int, replicas: int
) -> tf.data.Dataset:
    """Keeps the images and labels of `dataset`, batching it if it holds single images.

    With None for `num_classes` there are no labels; with 0, they are passed on as they are.
    """
    needs_labels = num_classes is not None

    def select(*element: Any) -> tuple[tf.Tensor, ...]:
        if isinstance(element[0], Mapping):
            element = tuple(element[0][key] for key in ("image", "label") if key in element[0]) + (
                element[1:] if "image" in element[0] else ()
            )
        if len(element) < 1 + needs_labels or element[0].shape.rank not in (3, 4):
            wanted = "(images, labels)" if needs_labels else "images, (images, labels)"
            raise ValueError(
                f"Expected a dataset of {wanted} or dictionaries with an 'image' entry, with "
                f"images of a known rank. Received: {dataset.element_spec}."
            )
        return element[: 1 + needs_labels]

    def finish(images: tf.Tensor, *labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        images = images[..., None] if images.shape.rank == 3 else images
        labels = tuple(_class_indices(y, num_classes) if num_classes else y for y in labels)
        size = images.shape[0]
        if replicas == 1 or (size is not None and size % replicas == 0):
            return (images, *labels)
        size = tf.shape(images)[0]
        missing = -size % replicas
        images = tf.gather(images, tf.range(size + missing) % size)
        padded = (
            tf.pad(y, [[0, missing]] + [[0, 0]] * (y.shape.rank - 1), constant_values=PADDING_LABEL)
            for y in labels
        )
        return (images, *padded)

    plain = tf.autograph.experimental.do_not_convert
    selected = dataset.map(plain(select))
    shape = selected.element_spec[0].shape
    if shape.rank == 3 and shape[-1] in (1, 3, 4, None):  # otherwise a batch of gray images
        selected = selected.batch(batch_size)
    return selected.map(plain(finish))


def first_batch(dataset: tf.data.Dataset) -> tuple[np.ndarray, ...]:
    """Returns the first batch, having checked that it holds pixels in 0-255."""
    batch = next(dataset.as_numpy_iterator(), None)
    if batch is None:
        raise ValueError("The dataset is empty. Is its batch size larger than the data?")
    images = batch[0]
    low, high = float(images.min()), float(images.max())
    # Bicubic resizing overshoots a little, so the bounds are loose.
    is_rescaled = images.dtype.kind == "f" and low < high <= 4
    if is_rescaled or not -64 <= low <= high <= 320:
        raise ValueError(
            f"Expected pixels in 0-255. Received: values from {low:.3g} to {high:.3g}. "
            "Pass unscaled pixels; if the encoder needs another range, give it `preprocess=`."
        )
    return batch


def _class_indices(labels: tf.Tensor, num_classes: int) -> tf.Tensor:
    if labels.dtype == tf.string or labels.shape.as_list()[1:] not in ([], [1], [num_classes]):
        raise ValueError(
            f"Expected a class index or a one-hot row of {num_classes} for each image. "
            f"Received: labels of shape {labels.shape} and type {labels.dtype.name}."
        )
    if labels.shape[1:] == [num_classes]:
        rows = tf.cast(labels, tf.float32)
        labels = tf.argmax(rows, axis=1)
        is_one_hot = tf.reduce_all(rows == tf.one_hot(labels, num_classes))
        with tf.control_dependencies([tf.Assert(is_one_hot, [_NOT_ONE_HOT])]):
            return tf.cast(labels, tf.int32)
    labels = labels if labels.shape.rank == 1 else labels[:, 0]
    indices = tf.cast(labels, tf.int32)
    valid = (indices >= 0) & (indices < num_classes) & (tf.cast(indices, labels.dtype) == labels)
    message = f"Labels must be whole numbers from 0 to {num_classes - 1}. Received:"
    with tf.control_dependencies([tf.Assert(tf.reduce_all(valid), [message, labels[~valid]])]):
        return tf.identity(indices)
