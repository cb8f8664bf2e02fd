"""Runs one protocol on a finished run, and records its result there."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

from tf_ssl.data import sources
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration, metrics, probes
from tf_ssl.protocols import compare, few_shot, finetuning, fitted, frozen
from tf_ssl.protocols import task as tasks
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.settings import KNNSettings, LabelSettings, RefitSettings
from tf_ssl.report import pictures
from tf_ssl.runs import directory, finished, messages, prediction, reporting
from tf_ssl.runs.devices import Devices
from tf_ssl.runs.finished import Kept, Run

Result = dict[str, Any]

_MOST_NEIGHBOURS = 200


def accuracy(
    run: Run, members: Sequence[Kept], source: Source, values: Mapping[str, Any]
) -> Result:
    """Scores classifiers that exist, on the one split of `source`."""
    card, ten_crop = members[0].card, values.get("ten_crop", False)
    data, lazy_chunks = prediction.predict(members, source, ten_crop, values)
    (images,), chunks = data.splits.values(), list(lazy_chunks)
    sets = [sources.labels_in(images.store.split.class_names[row]) for row in images.rows]
    known = set(card.class_names)
    messages.report_unknown(unknown := sorted(set().union(*sets) - known))
    binarizer = MultiLabelBinarizer(classes=card.class_names, sparse_output=True)
    targets = binarizer.fit_transform(each & known for each in sets).astype(bool).toarray()
    if not card.is_multi_label and targets.sum(axis=1).max() > 1:
        raise UsageError(
            f"{source.name} has several labels an image, and the classifier gives one."
        )

    labeled, seen = targets.any(axis=1), np.concatenate([chunk.trained_on for chunk in chunks])
    if not labeled.any():
        raise UsageError(f"{source.name} has no image of any of the classifier's classes.")
    if not (scored := labeled & ~seen).any():
        raise UsageError(f"The run was trained on every image in {source.name}. Give other ones.")
    messages.report_left_out(copies := int(np.sum(labeled & seen)))
    targets = targets[scored] if card.is_multi_label else targets[scored].argmax(axis=1)
    probabilities = np.concatenate([chunk.probabilities for chunk in chunks])[scored]
    metric = tasks.chosen_metric(values.get("metric"), targets)
    result = _scores(metric, probabilities, targets, card.class_names) | {
        "copies_of_training_images": copies,
        "runs": [{"run_dir": str(each.folder), "head": each.card.head} for each in members],
        "ten_crop": ten_crop,
        "unknown_classes": unknown,
    }
    shown = pictures.errors(images[scored], targets, probabilities, card.class_names)
    return _record(run, "accuracy", data, result, shown)


def episodes(run: Run, source: Source, values: Mapping[str, Any]) -> Result:
    return _record(run, "fewshot", *few_shot.score(run, source, values), shown={})


def fit_and_score(
    run: Run,
    protocol: str,
    source: Source,
    values: Mapping[str, Any],
    hardware: Devices,
    began: float,
) -> Result:
    """Carries out any other protocol, and keeps the classifier that it fits."""
    side = sources.typical_side(source)
    task = tasks.make(run, source, values, needs_test=protocol != "compare")
    if protocol == "compare":
        task, classifier, logits, result = compare.compare(run, task, side, values, hardware, began)
        description = result["winner"]
    else:
        settings, backbone = LabelSettings.pick(values), Backbone.of(run)
        task = task.with_labels(max(settings.per_class, default=None), settings.label_fraction)
        if protocol == "knn":
            return _knn(run, backbone, task, KNNSettings.pick(values))
        if protocol == "logistic":
            classifier = frozen.logistic_regression(
                backbone, task, RefitSettings.pick(values).refit
            )
        elif protocol == "linear":
            classifier = frozen.linear_evaluation(backbone, task, values)
        else:
            classifier = finetuning.search(backbone, task, values, hardware)
        logits, description = (
            np.nan_to_num(classifier.logits(task.test)),
            f"the {protocol} classifier",
        )
        result = {"validation": task.score(classifier.validation_logits, task.validation)}

    folder, card = fitted.keep(classifier, task, run, protocol, description)
    result |= {"settings": classifier.chosen, "unsure_below": card.unsure_below}
    result |= {"classifier": folder and folder.name, "is_default": bool(folder and card.is_default)}
    probabilities = calibration.probabilities(logits / card.temperature, card.is_multi_label)
    return _conclude(run, protocol, task, logits, probabilities, result)


def _knn(run: Run, backbone: Backbone, task: tasks.Task, settings: KNNSettings) -> Result:
    # With more voters than a class has images, the large classes would win every vote.
    k = settings.k or int(
        np.clip(task.typical_class_size, 20 if task.is_multi_label else 1, _MOST_NEIGHBOURS)
    )
    bank = backbone.features(task.train), task.targets(task.train)
    votes = probes.knn(*bank, backbone.features(task.test), k, settings.temperature)
    votes = np.pad(votes, [(0, 0), (0, len(task.class_names) - votes.shape[1])])
    chosen = {"k": min(k, len(task.train)), "temperature": settings.temperature}
    return _conclude(run, "knn", task, votes, votes, {"settings": chosen})


def _conclude(
    run: Run,
    protocol: str,
    task: tasks.Task,
    scores: np.ndarray,
    probabilities: np.ndarray,
    result: Result,
) -> Result:
    targets = task.targets(task.test)
    about = {"labels": len(task.train), "chose_the_winner": task.test is task.validation}
    shown = pictures.errors(task.test, targets, probabilities, task.class_names)
    return _record(
        run,
        protocol,
        task.data,
        _scores(task.metric, scores, targets, task.class_names) | about | result,
        shown,
    )


def _scores(metric: str, scores: np.ndarray, targets: np.ndarray, names: list[str]) -> Result:
    values: Result = metrics.measure(scores, targets)
    if targets.ndim == 1:
        values["classes"] = metrics.recalls(metrics.hits(scores, targets), targets, names)
    interval = metrics.score_interval(metric, scores, targets)
    return {
        "score": values[metric],
        "metric": metric,
        "interval": interval,
        **values,
        "images": len(targets),
    }


def _record(
    run: Run, protocol: str, data: sources.Decoded, result: Result, shown: Mapping[str, np.ndarray]
) -> Result:
    result = {
        "protocol": protocol,
        **result,
        "data": finished.lasting_name(data.name),
        "skipped": data.skipped,
    }
    if os.access(run.path, os.W_OK):
        reporting.keep_pictures(
            run.path, directory.add_evaluation(run.path, protocol, result), shown
        )
        reporting.write(run.path, run.summary)
    else:
        messages.say(f"Nothing is kept, as {run.path} cannot be written to.")
    return result
