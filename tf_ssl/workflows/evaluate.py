"""Runs one evaluation protocol on a finished run, and records its result there."""

import os
from collections.abc import Mapping
from typing import Any

from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import log
from tf_ssl.data import sources
from tf_ssl.data.listing import Source
from tf_ssl.runs import directory
from tf_ssl.runs.finished import Run
from tf_ssl.training import cluster
from tf_ssl.workflows import use
from tf_ssl.workflows.protocol_settings import EvaluateConfig

Result = dict[str, Any]


def evaluate(config: EvaluateConfig, budget: Budget) -> Result:
    run = Run.open(config.run_dir[0])
    usual = "fewshot" if run.config.entry.family == "few_shot" else "knn"
    protocol = config.protocol or ("accuracy" if run.classifiers() else usual)
    config.check_for(protocol)
    runs = [*map(Run.open, config.run_dir)]
    for each in runs if protocol == "accuracy" else ():
        each.classifier(config.classifier, config.head)
    source, devices = cluster.open_and_start(
        lambda: sources.open_source(config.data), [config.data], config.devices
    )
    from tf_ssl.workflows import few_shot, protocols  # these need TensorFlow

    if protocol == "accuracy":
        return _record(run, protocol, *_accuracy(runs, source, config))
    if protocol == "fewshot":
        return _record(run, protocol, *few_shot.score(run, source, config), {})
    scored = protocols.fit_and_score(run, protocol, source, config, devices, budget)
    return _record(run, protocol, *scored)


def _accuracy(runs: list[Run], source: Source, config: EvaluateConfig) -> tuple[Any, Result, Any]:
    from tf_ssl.report import pictures
    from tf_ssl.serving import answers

    models = use.ensemble(runs, use.load_config_of(config))
    scored = answers.score(models, source, config.metric, config.group_by, config.ten_crop)
    stored = [run.classifier(config.classifier, config.head) for run in runs]
    members = [{"run_dir": str(each.folder), "head": each.metadata.head} for each in stored]
    shown = pictures.errors(
        scored.images, scored.targets, scored.probabilities, models[0].class_names
    )
    return scored.data, scored.result | {"runs": members}, shown


def _record(
    run: Run, protocol: str, data: sources.Decoded, result: Result, shown: Mapping[str, Any]
) -> Result:
    from tf_ssl.report import reporting

    about = {"data": sources.lasting_name(data.name), "skipped": data.skipped}
    result = {"protocol": protocol, **result, **about}
    if os.access(run.path, os.W_OK):
        with directory.adding_evaluation(run.path, protocol, result) as name:
            reporting.keep_pictures(run.path, name, shown)
            reporting.write(run.path, run.summary)
    else:
        log.warning(f"Nothing is kept, as {run.path} cannot be written to.")
    return result
