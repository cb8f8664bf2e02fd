"""Chooses `auto`'s head, and says what to expect of it on new images."""

from typing import Any, NamedTuple

import numpy as np

from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.evaluation.logistic import Head
from tf_ssl.report import wording
from tf_ssl.workflows.auto import heads
from tf_ssl.workflows.auto.embedding import Embedded, Pool

# New images differ more from the labelled ones than the folds do, so 90% needs a margin.
_SURE_OUT_OF_FOLD = 0.96
_FEWEST_ORDINARY = 10  # images that were not proposed, for the estimate to rest on them alone


class Labels(NamedTuple):
    train: Embedded  # the first part is cross-validated
    test: Embedded  # may be empty
    folds: list[heads.Fold]
    class_names: list[str]
    groups: Groups
    is_balanced: bool

    @property
    def metric(self) -> str:
        return "mean_per_class" if self.is_balanced else "top1"


class Fitted(NamedTuple):
    name: str  # of the way that was kept
    head: Head
    calibration: calibration.Calibration
    scored: Dataset  # may be empty
    logits: dict[str, np.ndarray]  # of those images, by each way
    gain: str  # over the earlier labels, in words


def fit(
    labels: Labels, pool: Pool, kinds: heads.Kinds, earlier: np.ndarray, proposed: np.ndarray
) -> Fitted:
    """Cross-validation chooses and calibrates. It also gives the score, if there is no test.

    `earlier` has the digests of the last round's labelled images. `proposed` has those of images
    that were labelled because they are hard, which would make the estimate too low.
    """
    truth, test = labels.train.labels, labels.test
    features = np.concatenate([labels.train.features, pool.images.features])
    classes = len(labels.class_names)
    ways = heads.ways_to_fit(features, kinds, truth, classes, labels.is_balanced, pool.turn_changes)
    scored, nothing = (
        labels.train.parts[0][heads.scored_in(labels.folds)],
        np.zeros_like(truth, bool),
    )

    def out_of_fold(way: heads.Fit) -> np.ndarray:
        return heads.out_of_fold(way, labels.folds, features, len(truth))

    def on_scored(way: heads.Fit) -> np.ndarray:
        return way(nothing)(test.features) if test else out_of_fold(way)

    name, calibrated, logits = list(ways)[-1], calibration.Calibration(), {}
    if scored:
        logits = {each: out_of_fold(way) for each, way in ways.items()}
        name = heads.chosen(logits, scored.labels, labels.metric)
        calibrated = calibration.fit(logits[name], scored.labels, _SURE_OUT_OF_FOLD)
    if test:
        scored, logits = test.parts[0], {each: on_scored(way) for each, way in ways.items()}

    gain, is_new = "", ~np.isin(labels.train.digests, earlier)
    masks = [nothing[:0]] if test else [fold.hidden for fold in labels.folds]
    kept = (truth[~is_new & ~np.pad(each, (0, len(truth) - len(each)))] for each in masks)
    if scored and is_new.any() and all(len(np.unique(each)) > 1 for each in kept):
        before = on_scored(lambda hidden: ways[name](hidden | is_new))
        old, new = (
            metrics.METRICS[labels.metric](x, scored.labels) for x in (before, logits[name])
        )
        gain = (
            f"The {is_new.sum():,} new labels take the score from {old:.1%} to {new:.1%}, on the "
            f"same {len(scored):,} {scored.store.spec.noun}."
        )
    if (is_ordinary := ~np.isin(scored.digests, proposed)).sum() >= _FEWEST_ORDINARY:
        scored, logits = scored[is_ordinary], {k: each[is_ordinary] for k, each in logits.items()}
    return Fitted(name, ways[name](nothing), calibrated, scored, logits, gain)


def result(labels: Labels, fitted: Fitted, other_networks: dict[str, float]) -> dict[str, Any]:
    """Returns the scores as an evaluation holds them. Some images must have been scored."""
    scored, count, noun = fitted.scored, len(labels.train), fitted.scored.store.spec.noun
    found = metrics.summary(
        labels.metric, fitted.logits[fitted.name], scored.labels, labels.class_names
    )
    metric = wording.METRIC_NAMES[labels.metric].lower().removesuffix(" accuracy")
    how = "on held-out" if labels.test else f"by cross-validation on {len(scored):,} labelled"
    verdict = (
        f"Expected {metric} accuracy on {noun} like these: {wording.with_interval(found)}, "
        f"measured {how} {noun}. Kept: {fitted.name}. {fitted.gain}"
    )
    probes = "; ".join(f"{name}, {score:.1%}" for name, score in other_networks.items())
    return found | {
        "protocol": "auto",
        "verdict": verdict.strip(),
        "winner": fitted.name,
        "candidates": heads.comparison(fitted.logits, scored.labels, labels.metric, count),
        "notes": [f"Cross-validated linear probes chose the network: {probes}."] * bool(probes),
        "labels": count,
        "skipped": [],
    }
