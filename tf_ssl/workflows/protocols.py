"""The evaluation protocols that fit a classifier to a run's encoder, and keep it."""

from typing import Any

import numpy as np

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core.budget import Budget
from tf_ssl.data import sources
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source
from tf_ssl.evaluation import calibration, metrics, probes
from tf_ssl.report import pictures
from tf_ssl.runs import manifest, models
from tf_ssl.runs.finished import Run, StoredClassifier
from tf_ssl.serving.metadata import Metadata
from tf_ssl.training.devices import Devices
from tf_ssl.workflows import compare, finetune, linear_probes
from tf_ssl.workflows.candidates import Candidate, FrozenEncoder
from tf_ssl.workflows.labels import LabeledSplits
from tf_ssl.workflows.protocol_settings import EvaluateConfig

_MOST_NEIGHBOURS = 200


def fit_and_score(
    run: Run,
    protocol: str,
    source: Source,
    config: EvaluateConfig,
    devices: Devices,
    budget: Budget,
) -> tuple[sources.Decoded, dict[str, Any], pictures.Arrays]:
    """Returns the data, the result, and what the report shows of it."""
    side, encoder = sources.typical_side(source, spec=run.config), FrozenEncoder.of(run)
    labels = LabeledSplits.of(run, source, config, needs_test=protocol != "compare")
    if protocol != "compare":
        labels = labels.limited(max(config.per_class, default=None), config.label_fraction)
    if protocol == "knn":
        votes, result = _knn(encoder, labels, config)
        return _scored(labels, votes, votes, result)

    with finetune.FineTuning(run, devices) as tuning:
        if protocol == "compare":
            labels, candidate, logits, result = compare.compare(
                run, labels, side, config, tuning, budget.of_minutes(config.minutes)
            )
        else:
            if protocol == "logistic":
                candidate = linear_probes.logistic_regression(encoder, labels, config.refit)
            elif protocol == "linear":
                candidate = linear_probes.linear_evaluation(encoder, labels, config)
            else:
                candidate = tuning.search(encoder, labels, config)
            logits = np.nan_to_num(candidate.logits(labels.test))
            result = {"validation": labels.score(candidate.validation_logits, labels.validation)}
        description = result.get("winner", f"the {protocol} classifier")
        name, stored = _keep(candidate, labels, run, protocol, description)
    about = stored.metadata
    result |= {"settings": candidate.reported, "unsure_below": about.unsure_below}
    result |= {"classifier": name, "is_default": bool(name and stored.is_default)}
    probabilities = calibration.probabilities(logits / about.temperature, about.is_multi_label)
    return _scored(labels, logits, probabilities, result)


def _knn(
    encoder: FrozenEncoder, labels: LabeledSplits, config: EvaluateConfig
) -> tuple[np.ndarray, Any]:
    # With more voters than a class has images, the large classes would win every vote.
    fewest = 20 if labels.is_multi_label else 1
    k = config.k or int(np.clip(labels.typical_class_size, fewest, _MOST_NEIGHBOURS))
    bank = encoder.features(labels.train), labels.targets(labels.train)
    votes = probes.knn(*bank, encoder.features(labels.test), k, config.temperature)
    votes = np.pad(votes, [(0, 0), (0, len(labels.class_names) - votes.shape[1])])
    return votes, {"settings": {"k": min(k, len(labels.train)), "temperature": config.temperature}}


def _scored(
    labels: LabeledSplits, scores: np.ndarray, probabilities: np.ndarray, own: dict[str, Any]
) -> tuple[sources.Decoded, dict[str, Any], pictures.Arrays]:
    targets, names = labels.targets(labels.test), labels.class_names
    result = metrics.summary(labels.metric, scores, targets, names)
    result |= {"labels": len(labels.train), "chose_the_winner": labels.test is labels.validation}
    return labels.data, result | own, pictures.errors(labels.test, targets, probabilities, names)


def _keep(
    candidate: Candidate, labels: LabeledSplits, run: Run, protocol: str, description: str
) -> tuple[str | None, StoredClassifier]:
    """Calibrates `candidate`, and saves it under the run's `classifiers/` if it can."""
    encoder, head = candidate.encoder, candidate.head
    fitted = calibration.fit(candidate.validation_logits, labels.targets(labels.validation))
    data, names = sources.lasting_name(labels.data.name), labels.class_names
    about = Metadata(
        description, names, head, {head: fitted}, data, labels.is_multi_label, encoder.padding
    )
    # A trial should not quietly displace a classifier that was trained or chosen for the job.
    is_default = protocol == "compare" or not run.has_chosen_classifier
    stored = StoredClassifier(
        run.path, about, encoder.spec.with_ranges(labels.data.spec), is_default
    )
    record = manifest.encoder_trained_on(run.encoder_file) | manifest.encoder_trained_on(
        encoder.name
    )
    for images in candidate.trained_on:
        record |= labels.splits.record(images) | TrainedOn(encoder.view(images).digests)
    familiar = Familiar.of(candidate.features, labels.validation, labels.train)
    return models.add_classifier(candidate.model(), stored, record, protocol, familiar), stored
