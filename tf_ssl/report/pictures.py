"""Gathers what the report shows, as small arrays that are kept with the run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from tf_ssl.data.dataset import Dataset
from tf_ssl.evaluation import metrics, probes

Arrays = dict[str, np.ndarray]

_THUMBNAIL = 96
_ROWS, _VIEWS, _NEIGHBOURS, _MISTAKES = 5, 6, 5, 12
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
    return {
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
    shown = {
        "scored": np.array(len(images)),
        "mistakes": _thumbnails(images[worst].centres()),
        "mistake_names": np.array(list(images[worst].names), str),
        "mistake_labels": np.array(
            [", ".join(np.atleast_1d(names[t])) for t in targets[worst]], str
        ),
        "mistake_guesses": names[guesses[worst]],
        "mistake_probabilities": confidences[worst],
    }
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


def _thumbnails(images: np.ndarray) -> np.ndarray:
    size = (min(max(images.shape[1:3]), _THUMBNAIL),) * 2
    if images.shape[1:3] == size or not len(images):
        return images
    return np.array([Image.fromarray(image).resize(size) for image in images])
