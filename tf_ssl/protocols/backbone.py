"""An encoder to build classifiers on, with the way that it sees images."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_ssl.augment.supervised import Augment
from tf_ssl.data.image_set import ImageSet
from tf_ssl.evaluation.features import Frozen
from tf_ssl.networks import catalog
from tf_ssl.runs import export, starts
from tf_ssl.runs.finished import Run

_USUAL_CROP_AREA = 0.5


class Backbone:
    """`values` holds the `encoder`, and a run's `image_size`, `decoded_side` and so on."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, self.size = values, values["image_size"]
        self.is_trained = catalog.has_weights(values["encoder"])
        self.padding = self.size // 8 if self.size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM else 0
        self._seen: dict[Any, ImageSet] = {}
        self._features: dict[Any, np.ndarray] = {}

    @classmethod
    def of(cls, run: Run) -> "Backbone":
        return cls(run.config | {"encoder": run.encoder_file})

    @property
    def description(self) -> str:
        return f"{self.encoder.name.partition('_')[0]} at {self.size} pixels"

    def new_encoder(self) -> keras.Model:
        return export.at_size(starts.encoder(self.values, any_size=False), self.size)

    def frozen(self, model: Callable[..., Any]) -> Callable[[ImageSet], Any]:
        apply = Frozen(model, self.size, self.values["centre_crop"])
        return lambda images: apply(self.view(images))

    def view(self, images: ImageSet) -> ImageSet:
        """Returns `images` as decoded for this encoder."""
        if _key(images) not in self._seen:
            self._seen[_key(images)] = images.at_side(self.values["decoded_side"])
        return self._seen[_key(images)]

    def features(self, images: ImageSet) -> np.ndarray:
        """Returns the untouched encoder's features, computed once for any subset of a set."""
        for (store, rows), features in self._features.items():
            known = np.frombuffer(rows, images.rows.dtype)
            if store is images.store and np.isin(images.rows, known).all():
                order = np.argsort(known)
                places = order[np.searchsorted(known, images.rows, sorter=order)]
                return features if np.array_equal(known, images.rows) else features[places]
        self._features[_key(images)] = np.nan_to_num(self._untouched(images), copy=False)
        return self._features[_key(images)]

    def augment(self, crop_area: float | None) -> Augment:
        """Returns shifts for small images and crops for others, and flips if the run had them."""
        flip = float(np.mean(self.values["flip"]))
        if crop_area is None and self.size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM:
            return Augment(self.size, padding=self.padding, flip=flip, seed=0)
        area = crop_area or _USUAL_CROP_AREA
        return Augment(self.size, padding=0, flip=flip, crop_area=area, crop_ratio=4 / 3, seed=0)

    @functools.cached_property
    def encoder(self) -> keras.Model:
        """It is never trained."""
        return self.new_encoder()

    @functools.cached_property
    def _untouched(self) -> Callable[[ImageSet], np.ndarray]:
        return self.frozen(self.encoder)


def _key(images: ImageSet) -> tuple[Any, bytes]:
    return images.store, images.rows.tobytes()
