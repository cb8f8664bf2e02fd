"""Scores a finished run on labelled images, and keeps any classifier that it fits.

python -m tf_ssl.evaluate --run_dir=DIR --data=SOURCE [--protocol=NAME] [--json]

accuracy  the classifier that the run has, or an ensemble of several runs'
knn       a weighted vote of the nearest training images
logistic  logistic regression on the frozen encoder
linear    a dense layer on the frozen encoder, by SGD on augmented images
finetune  the whole encoder, plain or with --sla
compare   the run against training from scratch and a stock network; keeps the winner
fewshot   episodes of a few classes, each learned from a few examples
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from tf_ssl import command_line
from tf_ssl.methods.table import METHODS
from tf_ssl.protocols import outcome, settings
from tf_ssl.runs import finished


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    values = command_line.parse(arguments, settings.all_groups(), __doc__)
    result = run(settings.without_overridden(values, command_line.typed(arguments)), began)
    print(json.dumps(result) if values.get("json") else outcome.describe(result))
    return 0


def run(values: Mapping[str, Any], began: float) -> dict[str, Any]:
    asked = settings.EvaluateSettings.pick(values)
    first = finished.open_run(asked.run_dir[0])
    usual = "fewshot" if METHODS[first.config["method"]].has_episodes else "knn"
    protocol = asked.protocol or ("accuracy" if first.classifier_folders() else usual)
    settings.check(values, protocol)
    is_fitted = protocol != "accuracy"
    choice = finished.ClassifierChoice.pick(values)
    members = [] if is_fitted else finished.open_ensemble(asked.run_dir, choice)

    from tf_ssl.data import sources

    source, hardware = command_line.open_and_start(lambda: sources.open_source(asked.data), values)
    from tf_ssl.protocols import evaluation  # needs TensorFlow

    if protocol == "fewshot":
        return evaluation.episodes(first, source, values)
    if is_fitted:
        return evaluation.fit_and_score(first, protocol, source, values, hardware, began)
    return evaluation.accuracy(first, members, source, values)


if __name__ == "__main__":
    command_line.run(main)
