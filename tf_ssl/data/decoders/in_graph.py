"""The input rule as TensorFlow operations, for exported models. It mirrors `decoding.py`."""

from typing import Any

import tensorflow as tf

from tf_ssl.data.decoders.deep import USUAL_WHITES
from tf_ssl.data.spec import LIGHT_INK, MOST_PIXELS, InputSpec

_ORIENTATION_TAG = 0x0112


def framed(images: tf.Tensor, spec: InputSpec) -> tf.Tensor:
    """Brings RGB images, or raw bands, of any size to the model's input, as float32."""
    if spec.file_channels:
        black, white = tf.unstack(tf.constant(spec.channel_ranges), axis=1)
        shares = (tf.gather(images, spec.channel_indices, axis=-1) - black) / (white - black)
        images = tf.round(
            255 * tf.clip_by_value(tf.where(tf.math.is_nan(shares), 0.0, shares), 0, 1)
        )
    if spec.decoded_side or not spec.is_cropped:  # a pretrained network notices the last level
        images = _as_decoded(images, spec.decoded_shape, spec.is_cropped)
    pixels = centre(images, spec.shape[:2], spec.centre_crop) if spec.is_cropped else images
    return tf.image.rgb_to_grayscale(pixels) if spec.channel_count < images.shape[-1] else pixels


def centre(images: tf.Tensor, shape: tuple[int, ...], share: float = 1.0) -> tf.Tensor:
    """Returns the largest middle part of [B, H, W, 3] with the aspect of `shape`, at that size.

    A `share` below 1 takes that share of its sides. The result is float32.
    """
    size, wanted = tf.cast(tf.shape(images)[1:3], tf.float32), tf.constant(shape, tf.float32)
    scale = tf.reduce_max(wanted / size) / share
    shift = (wanted - scale * size) / 2
    return tf.ensure_shape(
        _resized(images, shape, [scale, scale], shift), (None, *shape, images.shape[-1])
    )


def whole(images: tf.Tensor, longer_side: int) -> tf.Tensor:
    """Returns all of [B, H, W, 3] with that longer side, as float32."""
    own = tf.cast(tf.shape(images)[1:3], tf.float32)
    size = tf.maximum(tf.round(own * longer_side / tf.reduce_max(own)), 1)
    resized = _resized(images, tf.cast(size, tf.int32), size / own, [0.0, 0.0])
    return tf.ensure_shape(resized, (None, None, None, 3))


def _as_decoded(images: tf.Tensor, shape: tuple[int, int], is_cropped: bool) -> tf.Tensor:
    """Resizes as Pillow does: across, then down, in whole levels."""
    size = tf.cast(tf.shape(images)[1:3], tf.float32)
    scale = tf.fill([2], tf.reduce_max(shape / size)) if is_cropped else shape / size
    shift = (shape - scale * size) / 2
    across = _resized(images, [tf.shape(images)[1], shape[1]], [1.0, scale[1]], [0.0, shift[1]])
    down = _resized(_nearest(across), shape, [scale[0], 1.0], [shift[0], 0.0])
    return tf.ensure_shape(_nearest(down), (None, *shape, images.shape[-1]))


def _resized(images: tf.Tensor, size: Any, scale: Any, shift: Any) -> tf.Tensor:
    resized = tf.raw_ops.ScaleAndTranslate(
        images=images,
        size=size,
        scale=scale,
        translation=shift,
        kernel_type="keyscubic",  # with antialiasing, this is Pillow's bicubic filter
        antialias=True,
    )
    return tf.clip_by_value(resized, 0, 255)


def _nearest(levels: tf.Tensor) -> tf.Tensor:
    return tf.floor(levels + 0.5)


def decode(encoded: tf.Tensor, spec: InputSpec | None = None) -> tf.Tensor:
    """Returns one JPEG or PNG file as upright uint8 [H, W, 3]; refuses other formats."""
    is_jpeg, is_png = (
        tf.strings.substr(encoded, 0, len(magic)) == magic for magic in (b"\xff\xd8", b"\x89PNG")
    )
    refusal = "from_bytes takes JPEG and PNG files. Decode others and call serving_default."
    with _only_if(is_jpeg | is_png, refusal):
        image = tf.cond(
            is_jpeg,
            lambda: _decode_jpeg(encoded),
            lambda: _decode_png(encoded, spec or InputSpec()),
        )
    return _upright(image, _orientation(encoded, tf.where(is_jpeg, b"Exif\0\0", b"eXIf")))


def _decode_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    with _within_limit(tf.io.extract_jpeg_shape(encoded)[:2]):
        return tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")


def _decode_png(encoded: tf.Tensor, spec: InputSpec) -> tf.Tensor:
    size = tf.io.decode_raw(tf.strings.substr(encoded, 16, 8), tf.int32, little_endian=False)
    with _within_limit(size):
        rgba = tf.io.decode_png(encoded, channels=4, dtype=tf.uint16)
    color, alpha = tf.split(tf.cast(rgba, tf.float32), [3, 1], axis=-1)
    bits = tf.io.decode_raw(tf.strings.substr(encoded, 24, 1), tf.uint8)[0]
    deep_range = [*map(float, spec.integer_range)] if spec.integer_range else _fitting_range(color)
    black, white = tf.unstack(tf.where(bits == 16, deep_range, [0.0, 65535.0]))
    shares = (color - black) / (white - black)
    # TensorFlow gives an opaque file of under 8 bits the alpha 2**bits - 1 instead of 255.
    is_opaque = (bits < 8) & (tf.size(_after(b"tRNS", encoded)) == 0)
    opacity = tf.where(is_opaque, 1.0, alpha / 65535)
    is_on_scale = tf.reduce_mean(tf.cast(shares > 2, tf.float32)) <= 0.5
    with _only_if(is_on_scale, "Most values are far above the range that the model knows."):
        levels, opacity = (tf.round(255 * tf.clip_by_value(x, 0, 1)) for x in (shares, opacity))
    paper = 255.0
    if spec.pixel_rule > 1:
        opacity = tf.where(tf.reduce_any(opacity > 0), opacity, 255.0)
        light = tf.where(tf.reduce_min(levels, -1, keepdims=True) >= LIGHT_INK, opacity, 0.0)
        paper = tf.where(4 * tf.reduce_sum(light) > tf.reduce_sum(opacity), 128.0, 255.0)
    return tf.cast(tf.round(paper - (paper - levels) * opacity / 255), tf.uint8)


def _fitting_range(values: tf.Tensor) -> tf.Tensor:
    low, high = tf.reduce_min(values), tf.reduce_max(values)
    whites = tf.constant(USUAL_WHITES["integer_range"], tf.float32)
    white = tf.reduce_min(tf.where(high <= whites, whites, 65535.0))
    return tf.where((high - low >= white / 4) | (low == high), [0.0, white], [low, high])


def _within_limit(size: tf.Tensor) -> Any:
    pixels = tf.reduce_prod(tf.cast(size, tf.int64))
    return _only_if(pixels <= MOST_PIXELS, f"More than the limit of {MOST_PIXELS:,} pixels.")


def _only_if(condition: tf.Tensor, refusal: str) -> Any:
    return tf.control_dependencies([tf.Assert(condition, [refusal])])


def _after(marker: tf.Tensor | bytes, encoded: tf.Tensor) -> tf.Tensor:
    """Returns what follows the first `marker` as one string, or no string if there is none."""
    return tf.raw_ops.StringSplitV2(input=[encoded], sep=marker, maxsplit=1).values[1:]


def _orientation(encoded: tf.Tensor, marker: tf.Tensor) -> tf.Tensor:
    """Reads the EXIF orientation, 1 to 8, from the TIFF block that follows `marker`; else 1."""
    block = tf.strings.reduce_join(_after(marker, encoded))
    tiff = tf.cast(tf.io.decode_raw(block, tf.uint8, fixed_length=1 << 16), tf.int32)
    little_endian = tiff[0] == ord("I")

    def short(at: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(tiff, tf.minimum(at + i, (1 << 16) - 1)) for i in (0, 1))
        return tf.where(little_endian, first + 256 * second, 256 * first + second)

    directory = short(tf.where(little_endian, 4, 6))  # the low half of a 32-bit offset
    entries = directory + 2 + 12 * tf.range(short(directory))
    values = tf.where(short(entries) == _ORIENTATION_TAG, short(entries + 8), 1)
    orientation = tf.reduce_max(tf.concat([[1], values], axis=0))
    return tf.where((short(2) == 42) & (orientation <= 8), orientation, 1)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    image = tf.cond(orientation >= 5, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    for axis, orientations in ((0, [3, 4, 7, 8]), (1, [2, 3, 6, 7])):
        mirrored = tf.reduce_any(orientation == tf.constant(orientations))
        image = tf.where(mirrored, tf.reverse(image, [axis]), image)
    return image
