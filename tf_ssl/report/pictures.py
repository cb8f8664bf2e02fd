"""Gathers what the report shows, as small arrays that are kept with the run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from sklearn.preprocessing import normalize

from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders.decoding import read_sound
from tf_ssl.data.spec import drawn_channels
from tf_ssl.evaluation import metrics, probes
from tf_ssl.report import figures

Arrays = dict[str, np.ndarray]

_THUMBNAIL = 96
_ROWS, _VIEWS, _NEIGHBOURS, _MISTAKES = 5, 6, 5, 12
_SUSPICIOUS = 0.6
_MOST_CONFUSED = 12  # classes in the table


class Embeddings:
    """Follows a sample of images from the encoder's start to its end."""

    def __init__(
        self, encode: Callable[[Dataset], np.ndarray], images: Dataset, class_names: Sequence[str]
    ) -> None:
        self._encode, self._class_names = encode, class_names
        self._images = images.sample(400 if images.store.side <= 128 else 150, seed=0)
        self._before = np.nan_to_num(encode(self._images))

    def pictures(self) -> Arrays:
        images, after = self._images, np.nan_to_num(self._encode(self._images))
        if len(images) < 4:
            return {}
        queries = np.random.default_rng(0).permutation(len(images))[:_ROWS]

        def nearest(features: np.ndarray) -> np.ndarray:
            rows = probes.nearest(features, features[queries], _NEIGHBOURS + 1)[0]
            others = [
                row[row != query][: len(row) - 1] for row, query in zip(rows, queries, strict=True)
            ]
            return np.column_stack([queries, others])

        from sklearn.manifold import TSNE

        # A trace of noise lets the layout cope with equal embeddings.
        points = normalize(after) + np.random.default_rng(0).normal(0, 1e-6, after.shape)
        layout = TSNE(perplexity=min(30, (len(images) - 1) / 3), max_iter=400, random_state=0)
        return {
            "sample": _thumbnails(images.centres()),
            "sample_labels": images.labels,
            "class_names": np.array(self._class_names, str),
            "map": layout.fit_transform(points),
            "neighbours_before": nearest(self._before),
            "neighbours_after": nearest(after),
        }


def views(images: Dataset, layers: Sequence[Callable[[np.ndarray], Any]]) -> Arrays:
    originals = images.sample(_ROWS, seed=1).centres()
    drawn = [np.asarray(layers[i % len(layers)](originals)) for i in range(_VIEWS)]
    as_bytes = [each.round().clip(0, 255).astype(np.uint8) for each in drawn]
    return examples(images) | {
        "originals": _thumbnails(originals),
        "views": np.stack([*map(_thumbnails, as_bytes)], 1),
    }


def errors(
    images: Dataset, targets: np.ndarray, probabilities_qn: np.ndarray, class_names: Sequence[str]
) -> Arrays:
    """Returns the confusions of the most confused classes, and the most confident mistakes."""
    names, probabilities_qn = np.array(class_names), np.nan_to_num(probabilities_qn)
    guesses = probabilities_qn.argmax(axis=1)
    confidences = probabilities_qn.max(axis=1)
    is_wrong = ~metrics.hits(probabilities_qn, targets)
    worst = np.flatnonzero(is_wrong)[np.argsort(-confidences[is_wrong], kind="stable")][:_MISTAKES]
    labels = [", ".join(np.atleast_1d(names[each])) for each in targets[worst]]
    shown = _captioned("mistake", images[worst], labels, names[guesses[worst]], confidences[worst])
    shown |= examples(images) | {"scored": np.array(len(images))}
    if targets.ndim == 2:
        return shown
    involved = np.bincount(
        np.concatenate([targets[is_wrong], guesses[is_wrong]]), minlength=len(names)
    )
    classes = np.sort(np.argsort(-involved, kind="stable")[:_MOST_CONFUSED])
    counts = (targets == classes[:, None]).astype(int) @ (guesses[:, None] == classes)
    totals = np.bincount(targets, minlength=len(names))[classes]
    return shown | {
        "confused_classes": names[classes],
        "confusions": counts,
        "class_totals": totals,
    }


def suspects(
    images: Dataset, likely: np.ndarray, probabilities: np.ndarray, class_names: Sequence[str]
) -> Arrays:
    """Returns the first of the images whose labels look wrong, if another class is far likelier."""
    rows = np.flatnonzero((likely != images.labels) & (probabilities >= _SUSPICIOUS))[:_MISTAKES]
    names = np.array(class_names)
    return _captioned(
        "suspect",
        images[rows],
        names[images.labels[rows]],
        names[likely[rows]],
        probabilities[rows],
    )


def examples(images: Dataset) -> Arrays:
    """Returns a few recordings to listen to, and nothing for images."""
    if not images.store.spec.is_sound:
        return {}
    images = images.sample(_ROWS, seed=1)
    names = np.array(list(images.names), str)
    return {
        "examples": _thumbnails(images.centres()),
        "example_names": names,
        "example_sounds": _sounds(images),
    }


def to_label(image: Dataset) -> dict[str, str]:
    """Returns one image as the labelling page shows it."""
    sounds = {"sound": figures.sound(_sounds(image)[0])} if image.store.spec.is_sound else {}
    return {"picture": figures.image(_as_rgb(image.centres())[0])} | sounds


def _captioned(
    kind: str, images: Dataset, labels: Any, guesses: np.ndarray, probabilities: np.ndarray
) -> Arrays:
    own = {"names": np.array(list(images.names), str), "labels": np.array(labels, str)}
    own |= {"guesses": guesses, "probabilities": probabilities, "sounds": _sounds(images)}
    return {f"{kind}s": _thumbnails(images.centres())} | {f"{kind}_{k}": v for k, v in own.items()}


def _sounds(images: Dataset) -> np.ndarray:
    """Returns the middle window of each recording as int16; for images, no rows."""
    if not (spec := images.store.spec).is_sound:
        return np.zeros((0, 0), np.int16)
    sounds = np.zeros((len(images), spec.width * spec.hop), np.int16)
    for own, row in zip(sounds, images.rows, strict=True):
        waveform = read_sound(images.store.split.fetch(row))
        middle = waveform[max(len(waveform) - len(own), 0) // 2 :][: len(own)]
        own[: len(middle)] = 30_000 * middle / np.abs(waveform).max()
    return sounds


def _as_rgb(images: np.ndarray) -> np.ndarray:
    return images[..., drawn_channels(images.shape[-1])]


def _thumbnails(images: np.ndarray) -> np.ndarray:
    size, images = (min(max(images.shape[1:3]), _THUMBNAIL),) * 2, _as_rgb(images)
    if images.shape[1:3] == size or not len(images):
        return images
    return np.array([Image.fromarray(image).resize(size) for image in images])
