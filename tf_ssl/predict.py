"""Classifies images with a finished run, and writes a CSV of path, label, probability and unsure.

  python -m tf_ssl.predict --run_dir=DIR --data=SOURCE --output=F.csv [--support=FOLDER]

A transfer gives a CSV of boxes, or a folder of masks or depth maps.
"""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

from tf_ssl import command_line, storage
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings, Ranges
from tf_ssl.errors import UsageError
from tf_ssl.outputs import Output, OverwriteSettings
from tf_ssl.runs import finished, spreadsheet, use_settings
from tf_ssl.settings import setting

COLUMNS = ("path", "label", "probability", "unsure")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(OverwriteSettings):
    """What to classify."""

    run_dir: list[str] = setting("A finished run. Repeat the flag for an ensemble of several.")
    data: str = setting("An image, a folder of images at any depth, a CSV file or tfds:NAME.")
    output: str = setting("The file or folder to write.")
    unsure_below: float | None = setting(
        "A lower probability is marked unsure. The default comes from validation images.",
        None, low=0, high=1,
    )  # fmt: skip


def main(arguments: list[str]) -> int:
    groups = [PredictSettings, use_settings.SupportSettings, finished.ClassifierChoice]
    values = command_line.parse(
        arguments, [*groups, use_settings.VotingSettings, Ranges, CacheSettings], __doc__
    )
    settings, support = PredictSettings.pick(values), None
    if "support" not in values and (transfer := finished.open_transfer(settings.run_dir[0])):
        return _predict_densely(transfer, settings, values)
    if "support" in values:
        use_settings.check_support(values)
        runs, support = (
            [*map(finished.open_run, settings.run_dir)],
            sources.open_source(values["support"]),
        )
    else:
        members = finished.open_ensemble(settings.run_dir, finished.ClassifierChoice.pick(values))
    output = Output(settings.output, settings.overwrite)

    source, _ = command_line.open_and_start(lambda: sources.open_whole(settings.data), values)
    from tf_ssl.protocols import few_shot  # needs TensorFlow
    from tf_ssl.runs import prediction

    with storage.scratch() as folder:
        if support:
            members = [few_shot.from_support(run, support, folder, values) for run in runs]
        decoded = prediction.read_for(members, source, values)
        chunks = prediction.predict(members, decoded, values.get("ten_crop", False))
    usual = statistics.mean(member.card.unsure_below for member in members)
    threshold = values.get("unsure_below", usual)
    named, card = spreadsheet.path_writer(output), members[0].card
    rows = [(named(path), *row) for each in chunks for path, *row in _rows(each, card, threshold)]
    spreadsheet.write(output, COLUMNS, rows)
    unsure = sum(row[-1] == "yes" for row in rows)
    written = f"Wrote {len(rows):,} predictions to {output.path}"
    print(f"{written}; {unsure:,} unsure (below {threshold:.0%})")
    return 0


def _predict_densely(run: finished.Run, settings: PredictSettings, values: dict[str, Any]) -> int:
    has_boxes = run.config["method"] == "detection"
    use_settings.check_transfer(
        run, values, ["data", *vars(Ranges()), *["unsure_below"] * has_boxes]
    )
    if len(settings.run_dir) > 1:
        raise UsageError("Only classifiers form an ensemble. Give one --run_dir.")
    source, _ = command_line.open_and_start(lambda: sources.open_whole(settings.data), values)
    from tf_ssl.runs.dense import prediction  # needs TensorFlow

    print(prediction.write(run, source, values))
    return 0


def _rows(chunk: Any, card: finished.Card, threshold: float) -> Iterator[tuple[str, ...]]:
    """With several labels an image, each that is likelier than not gets a row."""
    for path, probabilities in zip(chunk.images.paths, chunk.probabilities, strict=True):
        likely = (probabilities >= 0.5).nonzero()[0].tolist() if card.is_multi_label else []
        for label in likely or [probabilities.argmax()]:
            probability = probabilities[label]
            unsure = "no" if probability >= threshold else "yes"
            yield path, card.class_names[label], f"{probability:.6f}", unsure


if __name__ == "__main__":
    command_line.run(main)
