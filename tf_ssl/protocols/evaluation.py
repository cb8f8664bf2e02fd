"""Runs one protocol on a finished run, and records its result there."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

from tf_ssl.data import leaks, sources, spelling
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration, metrics, probes
from tf_ssl.protocols import compare, few_shot, finetuning, fitted, frozen
from tf_ssl.protocols import task as tasks
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.settings import KNNSettings, LabelSettings, RefitSettings
from tf_ssl.report import pictures
from tf_ssl.runs import directory, finished, messages, prediction, reporting, taught
from tf_ssl.runs.devices import Devices
from tf_ssl.runs.finished import Kept, Run

Result = dict[str, Any]

_MOST_NEIGHBOURS = 200


def accuracy(
    run: Run, members: Sequence[Kept], source: Source, values: Mapping[str, Any]
) -> Result:
    """Scores classifiers that exist, on the first split with labels of test, val and train."""
    card, ten_crop = members[0].card, values.get("ten_crop", False)
    labelled = [name for name, split in source.splits.items() if any(split.class_names)]
    name = next((each for each in ("test", "val") if each in labelled), "train")
    source = source._replace(splits={each: source.splits[each] for each in ("train", name)})
    source = sources.respelled(source, spelling.like(card.class_names))
    decoded = prediction.read_for(members, source, values)
    data, images = decoded[0], decoded[0].splits[name]
    sets = [sources.labels_in(images.store.split.class_names[row]) for row in images.rows]
    known = set(card.class_names)
    messages.report_unknown(unknown := sorted(set().union(*sets) - known))
    binarizer = MultiLabelBinarizer(classes=card.class_names, sparse_output=True)
    targets = binarizer.fit_transform(each & known for each in sets).astype(bool).toarray()
    if not card.is_multi_label and targets.sum(axis=1).max(initial=0) > 1:
        raise UsageError(
            f"{source.name} has several labels an image, and the classifier gives one."
        )
    if not (labeled := targets.any(axis=1)).any():
        raise UsageError(f"{source.name} has no image of any of the classifier's classes.")

    found = [
        _leaks(*each, name, values.get("group_by")) for each in zip(members, decoded, strict=True)
    ]
    is_copy, is_related = np.any(found, axis=0) & labeled
    if not (scored := labeled & ~is_copy & ~is_related).any():
        advice = ", or --group_by=none if they are no groups" if is_related.any() else ""
        raise UsageError(
            f"The run was trained on every image in {source.name}, or on a copy or the group of "
            f"it. Give other images{advice}."
        )
    messages.report_left_out(copies := int(is_copy.sum()), related := int(is_related.sum()))
    targets = targets[scored] if card.is_multi_label else targets[scored].argmax(axis=1)
    unseen = [each._replace(splits={name: each.splits[name][scored]}) for each in decoded]
    chunks = prediction.predict(members, unseen, ten_crop)
    probabilities = np.concatenate([chunk.probabilities for chunk in chunks])
    metric = tasks.chosen_metric(values.get("metric"), targets)
    result = _scores(metric, probabilities, targets, card.class_names) | {
        "copies_of_training_images": copies,
        "in_groups_of_training_images": related,
        "runs": [{"run_dir": str(each.folder), "head": each.card.head} for each in members],
        "ten_crop": ten_crop,
        "unknown_classes": unknown,
    }
    shown = pictures.errors(images[scored], targets, probabilities, card.class_names)
    return _record(run, "accuracy", data, result, shown)


def _leaks(kept: Kept, data: sources.Decoded, split: str, group_by: str | None) -> leaks.Leaks:
    """Applies the rules of the run's own score, wherever the training images lie now."""
    before, train = taught.read(kept.trained_on_file), data.splits["train"]
    is_trained_on = np.isin(train.digests, before.digests)
    # If these are the model's own splits, the groups that validated it are left out as well.
    training = train if split != "train" and is_trained_on.any() else train[is_trained_on]
    config = directory.read_config(kept.folder) or directory.read_config(kept.folder.parents[1])
    rule = group_by or before.group_by or (config or {})["group_by"]
    classes = [*kept.card.class_names, *data.class_names, *data.unknown_classes]
    groups = Groups(rule, classes, lenient=group_by is None)
    images = data.splits[split]
    is_related = leaks.related(images, groups, training, before=before)
    is_copy = leaks.find(images, Groups("none"), train[is_trained_on], before=before).any
    return leaks.Leaks(is_copy & ~is_related, is_related)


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
        with directory.adding_evaluation(run.path, protocol, result) as name:
            reporting.keep_pictures(run.path, name, shown)
            reporting.write(run.path, run.summary)
    else:
        messages.say(f"Nothing is kept, as {run.path} cannot be written to.")
    return result
