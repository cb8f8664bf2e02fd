"""New classes from a few examples, on any run: scoring that, and keeping such a classifier."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.data import class_splits, leaks, sources
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.listing import Source, names_text
from tf_ssl.data.sampling import Episode
from tf_ssl.data.splits import per_class
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration, episodes
from tf_ssl.methods.support import Learner
from tf_ssl.methods.table import METHODS
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.settings import FewShotSettings
from tf_ssl.runs import export, finished, messages, new_classes, prediction
from tf_ssl.runs.finished import Card, Kept, Run
from tf_ssl.runs.taught import taught_to

_MOST_PER_CLASS = 600  # as in the standard sets


def score(
    run: Run, source: Source, values: Mapping[str, Any]
) -> tuple[sources.Decoded, dict[str, Any]]:
    settings, learner = FewShotSettings.pick(values), new_classes.learner_of(run)
    episode = Episode(settings.ways, settings.shots, settings.queries)
    learner.check_size(episode.ways * episode.shots, episode.ways)
    names = class_splits.class_names(source)
    if settings.class_split:
        names = sorted(class_splits.standard(source, settings.class_split)["test"])
    elif held := class_splits.held_out_by_folders(source):
        names = sorted(held.get("test") or held["val"])
    if len(names) < episode.ways:
        raise UsageError(
            f"{episode.ways}-way episodes need {episode.ways} classes, and {source.name} has "
            f"{len(names)}. {'Lower --ways' if len(names) > 1 else 'Put each in a subfolder'}."
        )
    data = _decoded(run, source, names, values)
    groups = Groups(settings.group_by or run.config["group_by"], names)
    before = taught_to(run.encoder_file)
    is_taught = leaks.find(data.splits["all"], Groups("none"), before=before).any
    known = run.config["class_names"] if METHODS[run.config["method"]].needs_labels else []
    known = run.summary.get("classes_used", known)
    is_related = leaks.related(data.splits["all"], groups, before=before) & ~is_taught
    is_related &= np.isin(names, known)[data.splits["all"].labels]  # a new class has no leak
    messages.report_left_out(copies := int(is_taught.sum()), int(is_related.sum()))
    seed = run.config["split_seed"] if settings.seed is None else settings.seed
    images = data.splits["all"][~is_taught & ~is_related]
    taught = np.setdiff1d(data.splits["all"].labels, images.labels)
    images = new_classes.fit_for_episodes(
        images, names, episode, "scored", ignored={names[label] for label in taught}
    )
    images = per_class(images, max(_MOST_PER_CLASS, episode.size), seed)
    new_classes.report_groups(images, groups, names, episode.shots)
    features = _features(Backbone.of(run), learner, images)
    each = episodes.accuracies(
        features,
        images.labels,
        learner,
        episode,
        settings.episodes,
        seed,
        new_classes.groups_of(images, groups),
    )
    used = [names[label] for label in np.unique(images.labels)]
    in_part = [names[i] for i in new_classes.taught_classes(data.splits["all"].labels, is_taught)]
    if seen := sorted(set(used) & {*known, *in_part}):
        messages.say(
            "The run was trained or validated on these classes, so they are not new to it, and "
            f"flatter its score: {names_text(seen)}"
        )
    return data, {
        "score": float(each.mean()),
        "metric": "top1",
        "interval": episodes.interval(each),
        "images": len(images),
        "classes_used": used,
        "classes_known_to_the_run": seen,
        "classes_left_out": sorted(set(names) - set(used)),
        "copies_of_training_images": copies,
        "settings": episode._asdict() | {"episodes": len(each), "solver": learner.solver},
    }


def from_support(run: Run, source: Source, folder: Path, values: Mapping[str, Any]) -> Kept:
    """Saves, below `folder`, a classifier for the classes of `source`."""
    names, learner = class_splits.class_names(source), new_classes.learner_of(run)
    if len(names) < 2:
        raise UsageError(
            f"--support needs two or more class subfolders. {source.name} has {len(names)}."
        )
    source = source._replace(splits={"train": source.splits["train"]})  # the others may be scored
    learner.check_size(source.splits["train"].size, len(names))
    images, backbone = _decoded(run, source, names, values).splits["all"], Backbone.of(run)
    if empty := [name for i, name in enumerate(names) if i not in images.labels]:
        raise UsageError(f"--support has no readable example of {names_text(empty)}.")
    model = learner.fit(
        backbone.encoder, _features(backbone, learner, images), images.labels, names
    )
    card = Card(
        description=f"a classifier of {len(names):,} classes from {len(images):,} examples",
        class_names=names,
        is_multi_label=False,
        head=model.heads[-1],
        calibration={model.heads[-1]: calibration.Calibration()},
        data=finished.lasting_name(source.name),
        is_default=True,
        input={name: run.config.get(name, 0) for name in finished.INPUT_SETTINGS}
        | vars(images.store.ranges),
    )
    taught = taught_to(run.encoder_file) | leaks.TrainedOn.of(images, Groups("none"))
    return Kept(export.add_classifier(model, card, taught, folder, "support") or folder, card)


def _decoded(
    run: Run, source: Source, names: list[str], values: Mapping[str, Any]
) -> sources.Decoded:
    return prediction.decode(class_splits.pooled(source, {"all": names}), run.config, values, names)


def _features(backbone: Backbone, learner: Learner, images: ImageSet) -> np.ndarray:
    features = episodes.under_transforms(backbone.encoder, learner, backbone.size)
    return backbone.frozen(features)(images)
