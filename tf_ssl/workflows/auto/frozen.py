"""The default of `auto`: pretrained networks as they are, and a head that learns from the pool."""

import functools
import shlex
import shutil
import time
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError, full_disk_explained
from tf_ssl.core.messages import log, report_left_out, report_skipped
from tf_ssl.core.settings import as_flags
from tf_ssl.data import sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source, Split
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.table import FROZEN
from tf_ssl.networks import catalog, pretrained
from tf_ssl.report import pictures, reporting, wording
from tf_ssl.runs import directory, manifest, models, request
from tf_ssl.runs.config import RunConfig, config_of
from tf_ssl.runs.finished import StoredClassifier
from tf_ssl.serving.metadata import Metadata
from tf_ssl.serving.predictor import Predictor
from tf_ssl.tasks.imbalance import is_skewed
from tf_ssl.training.devices import Devices
from tf_ssl.workflows.auto import heads
from tf_ssl.workflows.auto.embedding import Embedder
from tf_ssl.workflows.candidates import with_head

_SIDES = 192, 256  # on a CPU, and on a GPU
_MOST_PER_MINUTE = 4000, 100_000  # labelled images that are decoded; more could never be embedded
_MOST_SCORED = 1000
# Fitting, saving and exporting take about this many times as long as building the networks.
_TO_FINISH = 5.0


class _Embedded(NamedTuple):
    parts: list[Dataset]  # labelled images to train on; the first part is cross-validated
    features: np.ndarray  # of those, and then of the pool
    test: Dataset  # may be empty
    test_features: np.ndarray
    groups: Groups

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([part.labels for part in self.parts])


class _Fitted(NamedTuple):
    name: str  # of the way that was kept
    head: Head
    calibration: calibration.Calibration
    metric: str
    scored: Dataset  # may be empty
    logits: dict[str, np.ndarray]  # of those images, by each way


def fit(
    asked: request.Request, given: dict[str, Any], labeled: Source, devices: Devices, budget: Budget
) -> Predictor:
    """Writes a run with the networks as its encoder. `given` holds the settings of `auto`."""
    name = f"{catalog.DINOV2} and {catalog.RESNET50}"
    own = {"method": FROZEN, "encoder": name, "run_dir": asked.run_dir}
    config = config_of({"image_size": _SIDES[devices.on_gpu], **asked.given, **own})
    log.info(f"Encoder:   {name} at {config.image_size} pixels\nRun:       {asked.run_dir}")
    began = time.process_time()  # which leaves out the wait for a download
    encoder, kinds = pretrained.dinov2_with_resnet(config.image_size)
    embedder = Embedder(encoder, config)
    budget = budget.reserving(_TO_FINISH * (time.process_time() - began))

    data = read_labels(asked, config, labeled, devices)
    config, pool = config.replace(**data.spec.as_dict()), labeled.splits["train"]
    is_unlabeled = np.array([not each for each in pool.class_names])
    embedder.is_cut_short = bool(data.splits["train"].store.split.size < sum(~is_unlabeled))
    if "labeled" in given:
        pool = sources.open_source(config.data).splits["train"]
    else:
        pool = pool.part(np.flatnonzero(is_unlabeled))
    found = _embed(data, pool, embedder, config, budget)
    report_skipped(skipped := [each for each in embedder.skipped if each not in data.skipped])
    counts = len(found.labels), len(found.features) - len(found.labels)
    log.info("Fitting to {:,} labelled and {:,} unlabelled images.".format(*counts))
    fitted = _fit_heads(found, kinds, data, config.seed)

    source, calibrated = sources.lasting_name(data.name), {"accuracy": fitted.calibration}
    description = f"auto's classifier ({fitted.name})"
    about = Metadata(description, data.class_names, "accuracy", calibrated, source)
    classifier = with_head(encoder, list(fitted.head), data.class_names)
    record = functools.reduce(or_, (TrainedOn.of(part, found.groups) for part in found.parts))
    with full_disk_explained(run_dir := asked.run_dir):
        _start_run(asked, config, data, encoder)
        stored = StoredClassifier(run_dir, about, config.input, is_default=True)
        kept = models.add_classifier(classifier, stored, record, "auto")
        summary = {
            "images_trained_on": counts[0],
            "unlabelled_images": counts[1],
            "classifier": kept,
            "verdict": _record_scores(run_dir, kept, about, found, fitted, embedder.is_cut_short),
            "weights_of_step": 0,
            "skipped": [*data.skipped, *skipped],
            "command": shlex.join(["python", "-m", "tf_ssl.auto", *as_flags(given)]),
        }
        reporting.write(run_dir, summary)
        directory.finish(run_dir, summary)
    about = about._replace(data="")  # to check the export on real images would take too long
    return Predictor(lambda: classifier.inference_model(about), config.input, about)


def read_labels(
    asked: request.Request, config: RunConfig, source: Source, devices: Devices
) -> sources.Decoded:
    """Decodes the labelled images, and refuses them if the run exists and has others."""
    most = round(_MOST_PER_MINUTE[devices.on_gpu] * max(config.minutes or 0, 1))
    data = sources.read(
        _with_fewer(source, most, config.seed), config.input, ReadingSettings.pick(config)
    )
    manifest.check_images({"data": data}, asked)
    return data


def _with_fewer(source: Source, most: int, seed: int) -> Source:
    """Keeps the labelled images, and at most `most` of a split, in their classes' proportions."""
    kept = {}
    for name, split in source.splits.items():
        rows = np.flatnonzero([*map(bool, split.class_names)])
        if len(rows) > most:
            labels = np.unique(np.array(split.class_names)[rows], return_inverse=True)[1]
            quota = np.maximum(np.bincount(labels) * most / len(rows), 2)
            rows = rows[rank_in_class(labels, np.random.default_rng(seed)) < quota[labels]]
        kept[name] = split if len(rows) == split.size else split.part(rows)
    return source._replace(splits=kept)


def _embed(
    data: sources.Decoded, pool: Split, embedder: Embedder, config: RunConfig, budget: Budget
) -> _Embedded:
    """Every label is trained on, but those of test/; or of val/, if there is no test/."""
    if not data.class_names:
        raise UsageError(f"{data.name} has readable images of one class or none.")
    groups, labeled = Groups(config.group_by, data.class_names), [data.splits["train"]]
    held = labeled[0][:0]
    if any(images.labeled() for name, images in data.splits.items() if name != "train"):
        own = splits.partition(data, splits.SHARE_OF_FEW_LABELS, config.seed, groups)
        if own.only_copies:
            raise UsageError(f"Every held-out image of {data.name} is a copy of a training image.")
        report_left_out(len(own.copies), own.related, data.unknown_classes)
        groups, held = own.groups, own.test or own.validation
        labeled += filter(None, [own.test and splits.apart_from(own.validation, held, groups)])

    a_quarter = budget.reserving(0.75 * budget.left)
    test = embedder.scored(held.sample(_MOST_SCORED, config.seed), a_quarter)
    parts, features = zip(*(embedder.labeled(each, budget) for each in labeled), strict=True)
    lenient = Groups(groups.rule, data.class_names, lenient=True)
    pooled = embedder.pool(pool, [*parts], held, lenient, budget)
    return _Embedded([*parts], np.concatenate([*features, pooled]), *test, groups)


def _fit_heads(found: _Embedded, kinds: Any, data: sources.Decoded, seed: int) -> _Fitted:
    """Cross-validation chooses and calibrates. It also gives the score, if there is no test."""
    labels, features = found.labels, found.features
    is_balanced = is_skewed(np.bincount(data.splits["train"].labels))
    metric = "mean_per_class" if is_balanced else "top1"
    ways = heads.ways_to_fit(features, kinds, labels, len(data.class_names), is_balanced)
    folds, nothing = heads.folds_of(found.parts[0], found.groups, seed), np.zeros(len(labels), bool)
    scored = found.parts[0][np.array([i for f in folds for i in np.flatnonzero(f.scored)], int)]
    name, calibrated, logits = list(ways)[-1], calibration.Calibration(), {}
    if scored:
        logits = {
            k: heads.out_of_fold(fit, folds, features, len(labels)) for k, fit in ways.items()
        }
        name = heads.chosen(logits, scored.labels, metric)
        calibrated = calibration.fit(logits[name], scored.labels)
    whole = {k: ways[k](nothing) for k in (ways if found.test else [name])}
    if found.test:
        logits = {k: head(found.test_features) for k, head in whole.items()}
    return _Fitted(name, whole[name], calibrated, metric, found.test or scored, logits)


def _record_scores(
    run_dir: Path, kept: Any, about: Metadata, found: _Embedded, fitted: _Fitted, is_cut_short: bool
) -> str:
    """Keeps them as an evaluation of the run, and returns the verdict."""
    if not (scored := fitted.scored):
        return "With one image of each class and no test/, no accuracy can be estimated."
    logits, count = fitted.logits[fitted.name], len(found.labels)
    result = metrics.summary(fitted.metric, logits, scored.labels, about.class_names)
    metric = wording.METRIC_NAMES[fitted.metric].lower().removesuffix(" accuracy")
    how = "on held-out" if found.test else f"by cross-validation on {len(scored):,} labelled"
    note = "The time ran out before every image was used. A new run with more `minutes` uses more."
    result |= {
        "protocol": "auto",
        "verdict": f"Expected {metric} accuracy on images like these: "
        f"{wording.with_interval(result)}, measured {how} images. Kept: {fitted.name}.",
        "winner": fitted.name,
        "candidates": heads.comparison(fitted.logits, scored.labels, fitted.metric, count),
        "notes": [note] * is_cut_short,
    }
    result |= {"labels": count, "classifier": kept, "data": about.data, "skipped": []}
    probabilities = calibration.probabilities(logits / about.temperature, is_multi_label=False)
    with directory.adding_evaluation(run_dir, "auto", result) as name:
        shown = pictures.errors(scored, scored.labels, probabilities, about.class_names)
        reporting.keep_pictures(run_dir, name, shown)
    return result["verdict"]


def _start_run(
    asked: request.Request, config: RunConfig, data: sources.Decoded, encoder: keras.Model
) -> None:
    run_dir, requested = Path(config.run_dir), request.absolute(asked.given)
    for name in (
        "classifiers",
        "evaluations",
        "pictures",
    ):  # of a call that died while it wrote them
        shutil.rmtree(run_dir / name, ignore_errors=True)
    directory.write_config(run_dir, request.absolute(config.as_dict()), requested, data.class_names)
    manifest.write_images({"data": data}, data.splits["train"].rows, run_dir)
    models.save(encoder, run_dir / directory.ENCODER)
