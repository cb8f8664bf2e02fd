"""Makes any Keras image model an encoder: pixels 0-255 in, one vector per image out."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.augment.layer import Augmentation
from tf_ssl.core.keras_compat import all_layers, is_augmentation

Preprocess = Callable[[Tensor], Tensor]
ImageShape = tuple[int | None, int | None, int | None]

# The networks of keras.applications that leave scaling to the caller, each known by the names of
# some layers, since users can rename the model. The others take 0-255 as it is.
_INPUT_MODE_BY_LAYERS = {
    ("conv1_conv", "conv2_block1_0_bn", "conv2_block1_add"): "caffe",  # ResNet
    ("conv1_conv", "conv2_block1_preact_bn"): "tf",  # ResNet V2
    ("conv1_conv", "conv2_block1_concat"): "torch",  # DenseNet
    ("block1_conv1", "block1_conv2", "block1_pool", "block3_conv3"): "caffe",  # VGG
    ("block1_conv1_act", "block2_sepconv1"): "tf",  # Xception
    ("conv_dw_1_relu", "conv_pw_1_relu"): "tf",  # MobileNet
    ("bn_Conv1", "expanded_conv_depthwise"): "tf",  # MobileNetV2
    ("mixed0", "mixed1"): "tf",  # InceptionV3
    ("mixed_5b", "block35_1_mixed"): "tf",  # InceptionResNetV2
    ("stem_bn1", "reduction_conv_1_stem_1"): "tf",  # NASNet
}
_RESHAPES_ONLY = (layers.InputLayer, layers.Resizing, layers.CenterCrop, layers.ZeroPadding2D)


def declared_shape(model: keras.Model) -> ImageShape | None:
    """Returns the (height, width, channels) that `model` was built for, if it says."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        raise ValueError(
            "The encoder must take one batch of images, [B, H, W, C]. "
            f"Received: an encoder with inputs {[x.shape for x in inputs]}."
        )
    return inputs[0].shape[1:]


def as_encoder(
    model: keras.Model, shape: ImageShape, preprocess: Preprocess | None = None
) -> keras.Model:
    """Returns `model` with its input scaling in front and a pool behind, where it needs them."""
    preprocess = preprocess or _application_preprocess(model)
    pixels = keras.Input(shape, name="pixels")
    features = model(preprocess(pixels) if preprocess else pixels)
    if not isinstance(features, Tensor) or features.ndim not in (2, 3, 4):
        raise ValueError(
            "The encoder must return one tensor: [B, D], [B, tokens, D] or [B, H, W, D]. "
            f"Received: {features}."
        )
    if features.ndim == 2 and not preprocess:
        return model
    if features.ndim > 2:
        pool = (
            layers.GlobalAveragePooling2D if features.ndim == 4 else layers.GlobalAveragePooling1D
        )
        features = pool()(features)
    return keras.Model(pixels, features, name=f"{model.name}_encoder")


def at_shape(encoder: keras.Model, shape: tuple[int, int, int]) -> keras.Model:
    if encoder.input_shape[1:] == shape:
        return encoder
    pixels = keras.Input(shape, name="pixels")
    return keras.Model(pixels, encoder(pixels), name=f"{encoder.name}_at_{shape[0]}")


def with_channels(encoder: keras.Model, count: int, picked: Sequence[int] = ()) -> keras.Model:
    """Returns an RGB `encoder` behind a trainable layer that mixes `count` channels into three.

    At the start, channels 1, 4, 7... are averaged to red, 2, 5, 8... to green, and the others to
    blue. That equals repeating the first layer's filters over the channels, as timm does. Or
    the three `picked` channels alone are used.
    """
    if encoder.input_shape[3] == count:
        return encoder
    pixels, places = (
        keras.Input((*encoder.input_shape[1:3], count), name="pixels"),
        np.arange(count),
    )
    shares = places[:, None] % 3 == np.arange(3) % count
    shares = places[:, None] == picked if picked else shares
    mixed = (layer := layers.Dense(3, use_bias=False, name="mix_channels"))(pixels)
    layer.set_weights([shares / shares.sum(axis=0)])
    return keras.Model(pixels, encoder(mixed), name=f"{encoder.name}_{count}_channels")


def load(path: Path) -> keras.Model:
    """Reads a .keras file without running any code from it."""
    zipfile.ZipFile(path).close()  # Keras calls a truncated archive a missing file
    return keras.saving.load_model(path, compile=False, safe_mode=True)


def batch_norms(model: keras.Model) -> list[layers.BatchNormalization]:
    return [layer for layer in all_layers(model) if isinstance(layer, layers.BatchNormalization)]


def momentum_for(steps: int) -> float:
    """Returns a momentum with which batch norm forgets its statistics within `steps`."""
    return max(1 - 10 / steps, 0.9)


def looks_new(model: keras.Model) -> bool:
    """Biases and batch norm start with all their values alike, and no training leaves them so."""
    vectors = [weight.numpy() for weight in model.weights if len(weight.shape) == 1]
    return bool(vectors) and all((vector == vector[0]).all() for vector in vectors)


def _application_preprocess(model: keras.Model) -> Preprocess | None:
    """Returns the scaling that `model` needs, if raw input reaches a keras.applications network."""
    steps = _steps(model)
    first = next((step for step in steps if not _keeps_pixel_range(step)), None)
    if isinstance(first, keras.Model):
        return _application_preprocess(first)
    names = {step.name for step in steps}
    mode = next((mode for known, mode in _INPUT_MODE_BY_LAYERS.items() if names >= {*known}), None)
    if mode is None or not isinstance(first, layers.Conv2D):
        return None
    return functools.partial(keras.applications.imagenet_utils.preprocess_input, mode=mode)


def _steps(model: keras.Model) -> list[keras.Operation]:
    """Returns the model's steps in order; a subclassed model does not show them."""
    return model.layers if isinstance(model, keras.Sequential) else getattr(model, "operations", [])


def _keeps_pixel_range(step: keras.Operation) -> bool:
    if isinstance(step, keras.Model):
        return bool(_steps(step)) and all(map(_keeps_pixel_range, _steps(step)))
    return is_augmentation(step) or isinstance(step, (Augmentation, *_RESHAPES_ONLY))
