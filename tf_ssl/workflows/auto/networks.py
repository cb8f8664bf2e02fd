"""The frozen networks that `auto` can build on, and their cached features."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import keras
import numpy as np

from tf_ssl.core.budget import Budget
from tf_ssl.data import sources
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.listing import digest
from tf_ssl.data.spec import CacheSettings, drawn_channels
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.evaluation.inference import Batched
from tf_ssl.networks import encoders, pretrained
from tf_ssl.networks.precision import computing_in
from tf_ssl.runs import directory, models
from tf_ssl.runs.config import FrozenConfig
from tf_ssl.runs.finished import Run
from tf_ssl.workflows import train
from tf_ssl.workflows.auto.heads import Kinds


@dataclasses.dataclass
class Network:
    """`config` has its name, its kinds of features, and their key in the cache.

    A stored network is loaded only if some image is not in the cache.
    """

    config: FrozenConfig
    build: Callable[[], keras.Model]

    @classmethod
    def of(cls, name: str, model: keras.Model, kinds: Kinds, config: FrozenConfig) -> Self:
        weights = digest(b"".join(each.numpy().tobytes()[:4096] for each in model.weights))
        key = f"{weights} {config.shape}"
        return cls(
            config.replace(encoder=name, kinds=tuple(kinds), features_key=key), lambda: model
        )

    @functools.cached_property
    def model(self) -> keras.Model:
        return self.build()

    @functools.cached_property
    def batched(self) -> Batched:
        with computing_in(self.config.precision, self.model):
            return Batched(self.model, self.config)

    @functools.cached_property
    def features(self) -> FeatureCache:
        return self._cached(lambda images: self.batched(images), "")

    @functools.cached_property
    def turned_features(self) -> FeatureCache:
        """Of images after a quarter turn."""
        return self._cached(lambda x: self.batched(np.rot90(x.centres(), axes=(1, 2))), " turned")

    def _cached(self, encode: Callable[[Dataset], np.ndarray], view: str) -> FeatureCache:
        return FeatureCache(encode, *self.config.cached_as(view=view), self.config)


def published(config: FrozenConfig) -> tuple[list[Network], float]:
    """Returns the usual network first, and the seconds that building took, without downloading."""
    began = time.process_time()
    found: dict[str, tuple[keras.Model, Kinds]]
    if config.is_sound:
        found = {"Whisper": pretrained.whisper_for(config.shape)}
    else:
        model, kinds = pretrained.dinov2_with_resnet(config.image_size)
        found = {"DINOv2 and ResNet-50": (model, kinds)}
    if config.file_channels:
        count = config.channel_count
        found = {f"DINOv2 and ResNet-50 on all {count} channels": _on_bands(model, kinds, count)}
        if count > 3:
            drawn = drawn_channels(count)
            numbers = ", ".join(str(config.channel_indices[i] + 1) for i in drawn)
            rgb = encoders.with_channels(model, count, drawn)
            found[f"DINOv2 and ResNet-50 on channels {numbers} as RGB"] = rgb, kinds
    options = [Network.of(name, *each, config) for name, each in found.items()]
    return options, time.process_time() - began


def from_scratch(config: FrozenConfig, seconds: float) -> Network:
    """Trains BYOL on the recordings, as a run of its own within this one."""
    run_dir, given = Path(config.run_dir, "byol"), CacheSettings.pick(config).as_dict()
    if not directory.read_config(run_dir):
        given |= {"data": config.data, "seed": config.seed, "evaluations": 1}
        width = config.input.replace(image_size=sources.USUAL_BANDS).width
        given |= {"labeled": config.labeled, "group_by": config.group_by, "image_width": width}
        given["minutes"] = round(max(seconds / 60, 0.01), 2)
    train.train(given | {"run_dir": run_dir}, Budget())
    own, spec = models.load(run_dir / directory.ENCODER), Run.open(run_dir).config.input
    # It takes a coarser spectrogram, which is close enough to the finer one made smaller.
    pixels = keras.Input(config.shape, name="pixels")
    model = keras.Model(pixels, own(keras.layers.Resizing(spec.height, spec.width)(pixels)))
    return Network.of("BYOL from scratch", model, [(model.output_shape[-1], 1.0)], config)


def _on_bands(rgb: keras.Model, kinds: Kinds, count: int) -> tuple[keras.Model, Kinds]:
    """Mixing channels into three loses their own levels, so those are features too."""
    mixed = encoders.with_channels(rgb, count)
    pixels = keras.Input(mixed.input_shape[1:], name="pixels")
    levels = keras.layers.GlobalAveragePooling2D()(pixels)
    features = keras.layers.Concatenate()([mixed(pixels), levels])
    return keras.Model(pixels, features, name=mixed.name), [*kinds, (count, 0.7)]
