"""The families of encoders that can be asked for by name. Loads without Keras."""

import re
from typing import NamedTuple

from tf_ssl.core.errors import UsageError

_BLOCKS = {
    8: (1, 1, 1),
    20: (3, 3, 3),
    32: (5, 5, 5),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
NAMES = ", ".join(f"resnet{depth}" for depth in _BLOCKS) + " (each also as x2, x3, x4), "
NAMES += "fastnet (also as x2, x3, x4), wrn40_2, conv4, resnet12"
HUB_PREFIX, APPLICATIONS_PREFIX = "hf:", "keras:"
STOCK, DINOV2 = "hf:timm/resnet18.a1_in1k", "hf:facebook/dinov2-small"
RESNET50, MOBILENET = "hf:timm/resnet50.a1_in1k", "hf:timm/mobilenetv3_small_100.lamb_in1k"
WHISPER = "hf:openai/whisper-tiny"
LARGEST_SIDE_FOR_SMALL_STEM = 64
# Each channel's mean and standard deviation, as shares of white.
NORMALIZATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "symmetric": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


class EncoderSpec(NamedTuple):
    """What a run needs to know of a family of encoders."""

    pattern: str  # that the names of its members match
    builder: str  # "module:function" of the name; for a new network, also of its size
    weights: str | None = None  # "published" or "file"; None for a random start
    is_small: bool = False  # made for small images and CPUs
    is_pooled: bool = True  # or else flattened, so that it takes one size only
    smallest_side: int = 4
    usual_sides: tuple[int, int] = (96, 224)  # the largest default input on a CPU, and on a GPU


_NEW, _PRETRAINED = "tf_ssl.networks.resnet:by_name", "tf_ssl.networks.pretrained:"
_FLAT, _FAST = "tf_ssl.networks.few_shot:by_name", "tf_ssl.networks.fastnet:by_name"
ENCODERS = (
    EncoderSpec(f"{HUB_PREFIX}.*", "tf_ssl.networks.published.hub:load", "published"),
    EncoderSpec(f"{APPLICATIONS_PREFIX}.*", _PRETRAINED + "from_applications", "published"),
    EncoderSpec(r".*\.keras", _PRETRAINED + "from_file", "file"),
    EncoderSpec(r"resnet(8|20|32)(x[1-4])?|wrn40_2", _NEW, is_small=True, usual_sides=(48, 48)),
    EncoderSpec(r"resnet(18|34|50|101|152|200)(x[1-4])?", _NEW),
    EncoderSpec(r"fastnet(x[1-4])?", _FAST, is_small=True, smallest_side=16, usual_sides=(48, 64)),
    EncoderSpec("conv4", _FLAT, None, True, False, smallest_side=16, usual_sides=(48, 48)),
    EncoderSpec("resnet12", _FLAT, is_pooled=False, smallest_side=16, usual_sides=(84, 84)),
)


class Architecture(NamedTuple):
    blocks: tuple[int, ...]  # per stage
    channels: int  # of the first stage; each later stage doubles them
    bottleneck: bool
    for_cifar: bool  # three narrow stages; unless pre-activation, shortcuts without parameters
    preactivation: bool = False


def find(encoder: str) -> EncoderSpec | None:
    return next((each for each in ENCODERS if re.fullmatch(each.pattern, encoder, re.DOTALL)), None)


def spec_of(encoder: str) -> EncoderSpec:
    if (spec := find(encoder)) is None:
        raise _unknown(encoder)
    return spec


def architecture(name: str) -> Architecture:
    """Looks up a ResNet such as `resnet18` or `resnet50x2`."""
    if name == "wrn40_2":
        return Architecture((6, 6, 6), 32, bottleneck=False, for_cifar=True, preactivation=True)
    match = re.fullmatch(r"resnet(\d+)(?:x([1-4]))?", name)
    if not match or int(match[1]) not in _BLOCKS:
        raise _unknown(name)
    depth, width = int(match[1]), int(match[2] or 1)
    for_cifar = len(_BLOCKS[depth]) == 3
    return Architecture(_BLOCKS[depth], (16 if for_cifar else 64) * width, depth >= 50, for_cifar)


def _unknown(name: str) -> UsageError:
    return UsageError(
        f"Unknown encoder {name!r}. Choose from {NAMES}; or give a run that exists, a .keras file, "
        f"or {STOCK}."
    )
