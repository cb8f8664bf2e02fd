"""Opens an encoder up into its feature maps, for segmentation, detection and depth."""

import copy
import functools
from typing import Any, NamedTuple

import keras
from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.core import keras_compat
from tf_ssl.networks import encoders
from tf_ssl.networks.few_shot import DROP_BLOCKS
from tf_ssl.networks.published import vit

_FIXES_THE_SIZE = (layers.Resizing, layers.CenterCrop)


def backbone(encoder: keras.Model, output_stride: int | None = None) -> keras.Model:
    """Returns a copy of `encoder` from pixels 0-255 of any size to its last map at each stride.

    Args:
        encoder: A convolutional Keras model, such as a run's `encoder.keras`; or a transformer of
            `pretrained`, which has one map, at the stride of its patches.
        output_stride: From this stride on, convolutions dilate instead of shrinking. The deepest
            map then has this stride, and the values that it had before lie on a grid within it.

    >>> from tf_ssl import resnet
    >>> maps = backbone(resnet("resnet20", 32), output_stride=2)(keras.ops.zeros((1, 30, 50, 3)))
    >>> {name: tuple(each.shape) for name, each in maps.items()}
    {'stride_1': (1, 30, 50, 16), 'stride_2': (1, 15, 25, 64)}
    """
    if output_stride is not None and (output_stride < 1 or output_stride.bit_count() != 1):
        raise ValueError(f"`output_stride` must be a power of two. Received: {output_stride}.")
    if transformer := vit.found_in(encoder):
        return vit.patch_map(copy.deepcopy(transformer))
    if any(isinstance(x, layers.MultiHeadAttention) for x in keras_compat.all_layers(encoder)):
        raise ValueError(
            f"A transformer must be one of `tf_ssl.pretrained`. Received: {encoder.name}."
        )
    shape = encoders.declared_shape(encoder) or (None, None, 3)
    pixels = keras.Input((None, None, shape[2]), name="pixels")
    replay = _Replay(pixels, output_stride)
    replay.apply(encoders.as_encoder(copy.deepcopy(encoder), shape), pixels)
    if not (maps := replay.maps()):
        raise ValueError(
            "A backbone needs a Functional or Sequential model with convolutions. "
            f"Received: {encoder.name}."
        )
    return keras.Model(pixels, maps, name=f"{encoder.name}_backbone")


def maps_by_stride(model: keras.Model) -> dict[int, Tensor]:
    """Returns the outputs of a `backbone`."""
    return {int(name.removeprefix("stride_")): each for name, each in model.output.items()}


class _Made(NamedTuple):
    tensor: Tensor
    stride: int
    dilation: int  # that the next convolution needs
    is_feature_map: bool


class _Replay:
    """Applies a model's operations, those of inner models too, to a new input. It alters them."""

    def __init__(self, pixels: Tensor, output_stride: int | None) -> None:
        self._output_stride = output_stride
        self._made = [_Made(pixels, 1, 1, False)]
        self._places, self._last_used = {id(pixels): 0}, dict[int, int]()
        self._owners: dict[str, Any] = {pixels.name: None}
        self._has_convolved = False

    def apply(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Sequential):
            return functools.reduce(lambda x, step: self.apply(step, x), operation.layers, args[0])
        if isinstance(operation, keras.Function):
            return keras_compat.replay(operation, args[0], self.apply)

        given = keras.tree.flatten((args, kwargs))
        places = [self._places[id(each)] for each in given if isinstance(each, Tensor)]
        stride = max(self._made[place].stride for place in places)
        dilation = max(self._made[place].dilation for place in places)
        is_dilating = self._output_stride is not None and stride >= self._output_stride
        is_padding = isinstance(operation, layers.ZeroPadding2D)
        if isinstance(operation, _FIXES_THE_SIZE) or (is_dilating and is_padding):
            return args[0]
        if operation.name.endswith(DROP_BLOCKS):  # their mask has a fixed size too
            return args[0][0]
        step = getattr(operation, "strides", (1,))[0]
        if getattr(operation, "kernel_size", None) == (2, 2) and step == 1:
            operation.padding = "same"  # or fastnet's maps would lose their last row and column
        if is_dilating and hasattr(operation, "strides"):
            operation.strides, operation.padding = (1, 1), "same"
            if max(getattr(operation, "kernel_size", (1,))) > 1:
                operation.dilation_rate = tuple(dilation * d for d in operation.dilation_rate)
            step, dilation = 1, dilation * step

        while self._owners.setdefault(operation.name, operation) is not operation:
            operation.name += "_inner"
        outputs = operation(*args, **kwargs)
        self._has_convolved |= hasattr(operation, "kernel_size")
        self._last_used |= dict.fromkeys(places, len(self._made))
        for each in keras.tree.flatten(outputs):
            is_map = self._has_convolved and each.shape[1:-1] == (None, None) and not is_padding
            self._places[id(each)] = len(self._made)
            self._made.append(_Made(each, stride * step, dilation, is_map))
        return outputs

    def maps(self) -> dict[str, Tensor]:
        """Returns the last map at each stride that no shortcut goes round."""
        maps, reach = {}, 0
        for place, made in enumerate(self._made):
            if made.is_feature_map and reach <= place:
                maps[f"stride_{made.stride}"] = made.tensor
            reach = max(reach, self._last_used.get(place, 0))
        return maps
