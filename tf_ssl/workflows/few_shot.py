"""New classes from a few examples, on any run: scoring that, and keeping such a classifier."""

from typing import Any

import numpy as np

from tf_ssl.augment import transform_sets
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, names_text, report_left_out
from tf_ssl.data import class_splits, leaks, sources
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Source
from tf_ssl.data.sampling import Episode
from tf_ssl.data.sources import Decoded
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.data.splits import per_class
from tf_ssl.evaluation import calibration, episodes
from tf_ssl.evaluation.solvers import FewShotHead
from tf_ssl.methods.few_shot import ProtoNet, from_examples
from tf_ssl.methods.table import FROZEN, EpisodeSettings
from tf_ssl.runs import manifest
from tf_ssl.runs.finished import Run
from tf_ssl.serving.metadata import Metadata
from tf_ssl.serving.predictor import Predictor
from tf_ssl.tasks import new_classes
from tf_ssl.workflows.candidates import FrozenEncoder
from tf_ssl.workflows.protocol_settings import EvaluateConfig

_MOST_PER_CLASS = 600  # as in the standard sets


def score(run: Run, source: Source, config: EvaluateConfig) -> tuple[Decoded, dict[str, Any]]:
    head, encoder = _head_of(run), FrozenEncoder.of(run)
    episode = Episode(config.ways, config.shots, config.queries)
    head.check_size(episode.ways * episode.shots, episode.ways)
    names = class_splits.class_names(source)
    if config.class_split:
        names = sorted(class_splits.standard(source, config.class_split)["test"])
    elif held := class_splits.held_out_by_folders(source):
        names = sorted(held.get("test") or held["val"])
    if len(names) < episode.ways:
        raise UsageError(
            f"{episode.ways}-way episodes need {episode.ways} classes, and {source.name} has "
            f"{len(names)}. {'Lower `ways`' if len(names) > 1 else 'Put each in a subfolder'}."
        )
    data = _decoded(run, source, names, config)
    groups = Groups(config.group_by or run.config.group_by, names)
    before = manifest.encoder_trained_on(run.encoder_file)
    is_trained_on = leaks.find(data.splits["all"], Groups("none"), before=before).any
    known = [] if run.config.entry.family in ("pretraining", FROZEN) else run.class_names
    known = run.summary.get("classes_used", known)
    is_related = leaks.related(data.splits["all"], groups, before=before) & ~is_trained_on
    is_related &= np.isin(names, known)[data.splits["all"].labels]  # a new class has no leak
    report_left_out(copies := int(is_trained_on.sum()), int(is_related.sum()))
    seed = run.config.split_seed if config.seed is None else config.seed
    images = data.splits["all"][~is_trained_on & ~is_related]
    emptied = np.setdiff1d(data.splits["all"].labels, images.labels)
    images = new_classes.usable_in_episodes(
        images, names, episode, "scored", ignored={names[label] for label in emptied}
    )
    images = per_class(images, max(_MOST_PER_CLASS, episode.size), seed)
    new_classes.report_groups(images, groups, names, episode.shots)
    features = episodes.under_transforms(encoder.model, head, encoder.spec)(images)
    each = episodes.accuracies(
        features,
        images.labels,
        head,
        episode,
        config.episodes,
        seed,
        new_classes.groups_of(images, groups),
    )
    used = [names[label] for label in np.unique(images.labels)]
    in_part = [
        names[i] for i in new_classes.trained_classes(data.splits["all"].labels, is_trained_on)
    ]
    if seen := sorted(set(used) & {*known, *in_part}):
        log.info(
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
        "settings": episode._asdict() | {"episodes": len(each), "solver": head.solver},
    }


def from_support(run: Run, source: Source, reading: ReadingSettings) -> Predictor:
    """Returns a classifier for the classes of `source`."""
    names, head, encoder = class_splits.class_names(source), _head_of(run), FrozenEncoder.of(run)
    if len(names) < 2:
        raise UsageError(
            f"`support` needs two or more class subfolders. {source.name} has {len(names)}."
        )
    source = source._replace(splits={"train": source.splits["train"]})  # the others may be scored
    head.check_size(source.splits["train"].size, len(names))
    images = (data := _decoded(run, source, names, reading)).splits["all"]
    if empty := [name for i, name in enumerate(names) if i not in images.labels]:
        raise UsageError(f"`support` has no readable example of {names_text(empty)}.")
    features = episodes.under_transforms(encoder.model, head, encoder.spec)(images)
    model = from_examples(head, encoder.model, features, images.labels, names)
    description = f"a classifier of {len(names):,} classes from {len(images):,} examples"
    uncalibrated = {model.heads[-1]: calibration.Calibration()}
    padding = getattr(run.config, "padding", 0)
    about = Metadata(description, names, model.heads[-1], uncalibrated, source.name, False, padding)
    record = manifest.encoder_trained_on(run.encoder_file)
    record |= leaks.TrainedOn.of(images, Groups("none"))
    return Predictor(lambda: model.inference_model(about), data.spec, about, record)


def _head_of(run: Run) -> FewShotHead:
    """Returns the way of learning new classes that the run was trained for, if any."""
    if not isinstance(own := run.config.method_settings, EpisodeSettings):
        return FewShotHead()
    solver = getattr(own, "solver", ProtoNet.solver)
    return FewShotHead(solver, transform_sets.members(own.transforms), run.summary["scale"])


def _decoded(run: Run, source: Source, names: list[str], reading: ReadingSettings) -> Decoded:
    return sources.read(
        class_splits.pooled(source, {"all": names}), run.config.input, reading, names
    )
