"""An encoder to build classifiers on, and a classifier that has been built on one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tf_ssl.augment.settings import NO_COLOR_CHANGES, WHOLE_IMAGE, ViewSettings
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.baselines import with_head
from tf_ssl.methods.classifier import Classifier
from tf_ssl.networks import catalog, encoders
from tf_ssl.runs.config import ClassificationConfig, RunConfig, config_of
from tf_ssl.runs.finished import Run
from tf_ssl.tasks import defaults, initial_encoder
from tf_ssl.workflows.labels import LabeledSplits

_USUAL_CROP_AREA = 0.5


class FrozenEncoder:
    """The encoder `name`, which sees images as `spec` says. `like` is the run it is set against."""

    def __init__(self, name: str, spec: InputSpec, like: RunConfig) -> None:
        self.name, self.spec, self._like = name, spec, like
        self.is_pretrained = bool(catalog.spec_of(name).weights)
        self._is_small = spec.image_size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM
        self.padding = spec.image_size // 8 * self._is_small
        self._seen: dict[Any, Dataset] = {}
        self._features: dict[Any, np.ndarray] = {}

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(run.encoder_file, run.config.input, run.config)

    @property
    def description(self) -> str:
        return f"{self.model.name.partition('_')[0]} at {self.spec.image_size} pixels"

    def config(self, crop_area: float | None = None, **values: Any) -> ClassificationConfig:
        """Returns a classifier's: shifts for small images, crops for others, the run's flips."""
        view: dict[str, Any] = {"crop_area": crop_area or _USUAL_CROP_AREA, "padding": 0}
        if crop_area is None and self._is_small:
            view = WHOLE_IMAGE | {"padding": self.padding}
        view |= NO_COLOR_CHANGES | {"flip": float(np.mean(ViewSettings.pick(self._like).flip))}
        if self.spec.is_sound:
            view |= defaults.for_sound(self._like) | {"padding": self.spec.image_size // 16}
            view |= {"transforms": "sound"}
        network = {"encoder": self.name, "normalization": self._like.normalization}
        return config_of(
            {"method": "supervised", **network, **self.spec.as_dict(), **view, **values}
        )

    def new_copy(self, seed: int = 0) -> keras.Model:
        return encoders.at_shape(initial_encoder.make(self.config(seed=seed)), self.spec.shape)

    def batched(self, function: Callable[[Any], Any]) -> Callable[[Dataset], Any]:
        apply = Batched(function, self.spec)
        return lambda images: apply(self.view(images))

    def view(self, images: Dataset) -> Dataset:
        """Returns `images` as decoded for this encoder."""
        if _key(images) not in self._seen:
            self._seen[_key(images)] = images.decoded_for(self.spec)
        return self._seen[_key(images)]

    def features(self, images: Dataset) -> np.ndarray:
        """Computes them once for any subset of a set."""
        for (store, rows), features in self._features.items():
            known = np.frombuffer(rows, images.rows.dtype)
            if store is images.store and np.isin(images.rows, known).all():
                order = np.argsort(known)
                places = order[np.searchsorted(known, images.rows, sorter=order)]
                return features if np.array_equal(known, images.rows) else features[places]
        self._features[_key(images)] = np.nan_to_num(self._encode(images), copy=False)
        return self._features[_key(images)]

    @functools.cached_property
    def model(self) -> keras.Model:
        """It is never trained."""
        return self.new_copy()

    @functools.cached_property
    def _encode(self) -> Callable[[Dataset], np.ndarray]:
        return self.batched(self.model)


class Candidate(NamedTuple):
    encoder: FrozenEncoder  # that it started from
    model: Callable[[], Classifier]
    head: str
    logits: Callable[[Dataset], np.ndarray]
    features: Callable[[Dataset], np.ndarray]
    validation_logits: np.ndarray  # from before any refit on those images
    trained_on: list[Dataset]
    reported: dict[str, Any]  # its settings, for the result

    @classmethod
    def linear(
        cls, encoder: FrozenEncoder, head: Head, labels: LabeledSplits, **settings: Any
    ) -> Self:
        def model() -> Classifier:
            return with_head(encoder.model, list(head), labels.class_names)

        def logits(images: Dataset) -> np.ndarray:
            return head(encoder.features(images))

        validation = logits(labels.validation)
        return cls(
            encoder,
            model,
            "accuracy",
            logits,
            encoder.features,
            validation,
            [labels.train],
            settings,
        )


def _key(images: Dataset) -> tuple[Any, bytes]:
    return images.store, images.rows.tobytes()
