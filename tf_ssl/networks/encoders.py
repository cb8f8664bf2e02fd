"""Makes any Keras image model an encoder: pixels 0-255 in, one vector per image out."""

import functools
from collections.abc import Callable, Iterator

import keras
from keras import KerasTensor as Tensor
from keras import layers

Preprocess = Callable[[Tensor], Tensor]
ImageShape = tuple[int | None, int | None, int | None]

# The networks of keras.applications that leave scaling to the caller, each known by a layer name
# of its own, since users can rename the model. The others take 0-255 as it is.
_INPUT_MODE_BY_LAYER = {
    "conv2_block1_preact_bn": "tf",  # ResNet V2
    "conv2_block1_concat": "torch",  # DenseNet
    "conv2_block1_0_bn": "caffe",  # ResNet; DenseNet has this name too, and so comes first
    "block2_sepconv1": "tf",  # Xception
    "block1_conv1": "caffe",  # VGG; likewise after Xception
    "conv_dw_1": "tf",  # MobileNet
    "bn_Conv1": "tf",  # MobileNetV2
    "mixed0": "tf",  # InceptionV3
    "mixed_5b": "tf",  # InceptionResNetV2
    "stem_bn1": "tf",  # NASNet
}
_KEEPS_PIXEL_RANGE = (layers.InputLayer, layers.Resizing, layers.CenterCrop, layers.ZeroPadding2D)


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


def all_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yields `layer` and every layer inside it, at any depth."""
    yield from layer._flatten_layers()


def _application_preprocess(model: keras.Model) -> Preprocess | None:
    """Returns the scaling that `model` needs, if raw input reaches a keras.applications network."""
    # A subclassed model does not show the order of its layers.
    steps = (
        model.layers if isinstance(model, keras.Sequential) else getattr(model, "operations", [])
    )
    first = next((step for step in steps if not isinstance(step, _KEEPS_PIXEL_RANGE)), None)
    if isinstance(first, keras.Model):
        return _application_preprocess(first)
    names = {step.name for step in steps}
    mode = next((mode for name, mode in _INPUT_MODE_BY_LAYER.items() if name in names), None)
    if mode is None or not isinstance(first, layers.Conv2D):
        return None
    return functools.partial(keras.applications.imagenet_utils.preprocess_input, mode=mode)
