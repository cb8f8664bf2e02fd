"""Pretrained networks: from the Hugging Face hub, from keras.applications, or from a file."""

from pathlib import Path

import keras
from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.core.keras_compat import all_layers
from tf_ssl.networks import catalog, encoders, resnet
from tf_ssl.networks.published import hub, vit
from tf_ssl.networks.published.hub import Unavailable


def pretrained(name: str) -> keras.Model:
    """Returns an encoder from pixels 0-255 of any size to pooled features, [B, D].

    Args:
        name: `hf:` and a ResNet, ViT, DINOv2, MobileNetV3-Small or Whisper on the Hugging Face
            hub, such as `hf:facebook/dinov2-small`, with `@REVISION` to pin it; `hf:FOLDER`, with
            the files of one; or `keras:MobileNetV2`, or another network of `keras.applications`.
            The features of a vision transformer are its class token.

    >>> encoder = pretrained("hf:timm/resnet18.a1_in1k")  # doctest: +SKIP
    """
    return (from_applications if name.startswith(catalog.APPLICATIONS_PREFIX) else hub.load)(name)


def dinov2_with_resnet(side: int) -> tuple[keras.Model, list[tuple[int, float]]]:
    """Returns both networks' features side by side, and the width and the weight of each kind.

    The ResNet sees the whole image, and DINOv2 has a closer look at the middle seven eighths. Their
    earlier layers are less bound to everyday photos, which helps with cells or views from above.
    """
    transformer, pixels = hub.load(catalog.DINOV2), keras.Input((side, side, 3), name="pixels")
    patch = transformer.get_layer("patches").strides[0]
    grid = max(round(7 / 8 * side / patch), 1)
    closer = layers.CenterCrop(grid * patch, grid * patch)(pixels)
    whole = layers.Resizing(*[round(5 / 6 * side)] * 2)(pixels)
    class_token, patch_tokens, earlier_tokens = vit.with_patch_tokens(transformer)(closer)
    pooled, earlier_map = resnet.with_third_stage(hub.load(catalog.RESNET50))(whole)
    kinds = [
        (class_token, 1.0),
        (layers.GlobalAveragePooling1D()(patch_tokens), 0.5),
        (pooled, 0.6),
        (_mean_of_middle(layers.Reshape((grid, grid, -1))(earlier_tokens)), 0.35),
        (_mean_of_middle(earlier_map), 0.45),
    ]
    features = layers.Concatenate()([each for each, _ in kinds])
    model = keras.Model(pixels, features, name="dinov2-and-resnet50")
    return model, [(each.shape[-1], weight) for each, weight in kinds]


def _mean_of_middle(maps: Tensor) -> Tensor:
    return layers.GlobalAveragePooling2D()(layers.Cropping2D(round(maps.shape[1] / 4))(maps))


def whisper_for(shape: tuple[int, int, int]) -> tuple[keras.Model, list[tuple[int, float]]]:
    """Returns Whisper's encoder for spectrograms of this shape, and its one kind of features."""
    model = encoders.at_shape(hub.load(catalog.WHISPER), shape)
    return model, [(model.output_shape[-1], 1.0)]


def from_file(name: str) -> keras.Model:
    try:
        model = encoders.load(Path(name).expanduser())
        shape = encoders.declared_shape(model) or (None, None, 3)
        if shape[2] is None or (shape[0] is None and shape[1]):
            raise ValueError(f"it takes images of shape {shape}")
        if isinstance(model, keras.Sequential) and None in shape and model.built:
            # Keras cannot load such a model again once it has been called at a fixed size.
            model = keras.Model(model.inputs[0], model.outputs[0], name=model.name)
        model = encoders.as_encoder(model, shape)
    except Exception as error:  # Keras raises many kinds for a model that it cannot build
        raise UsageError(
            f"Cannot use {name} as the encoder: {first_line(error)}. Give a whole .keras image "
            "model made of stock Keras layers."
        ) from error
    for layer in all_layers(model):
        layer.dtype_policy = "float32"  # a run's precision decides, and only for training
    return model


def input_sizes(name: str) -> tuple[int, int]:
    """Returns the side that the network was trained at, and what a side must be a multiple of."""
    if name.startswith(catalog.APPLICATIONS_PREFIX):
        return 224, 1  # true of most, and all take it
    config = hub.read_config(name)
    return config["side"], config["patch"]


def from_applications(name: str) -> keras.Model:
    builders = {key: value for key, value in vars(keras.applications).items() if callable(value)}
    build = builders.get(name.removeprefix(catalog.APPLICATIONS_PREFIX))
    if build is None:
        raise UsageError(f"keras.applications has no {name}. Choose from {', '.join(builders)}.")
    try:
        network = build(include_top=False, weights="imagenet", input_shape=(None, None, 3))
    except Exception as error:  # Keras reports a failed download as a plain Exception
        raise Unavailable(f"Cannot get the weights of {name} ({first_line(error)}).") from error
    return encoders.as_encoder(network, (None, None, 3))
