"""The pre-activation block of WideResNets (Zagoruyko and Komodakis 2016)."""

from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.networks.blocks import batch_norm, convolution


def wide_resnet_body(x: Tensor, blocks: tuple[int, ...], channels: int) -> Tensor:
    x = convolution(x, 16, 3, 1, "stem")
    for stage, count in enumerate(blocks):
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _block(x, channels << stage, stride, f"stage{stage}_block{block}")
    return _activate(x, "final")


def _block(x: Tensor, channels: int, stride: int, name: str) -> Tensor:
    activated = _activate(x, f"{name}_0")
    y = convolution(activated, channels, 3, stride, f"{name}_0")
    y = convolution(_activate(y, f"{name}_1"), channels, 3, 1, f"{name}_1")
    if x.shape[-1] != channels:
        x = convolution(activated, channels, 1, stride, f"{name}_shortcut")
    return layers.Add(name=f"{name}_add")([x, y])


def _activate(x: Tensor, name: str) -> Tensor:
    return layers.ReLU(name=f"{name}_relu")(batch_norm(f"{name}_norm")(x))
