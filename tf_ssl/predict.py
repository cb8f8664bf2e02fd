"""Classifies images with a finished run, and writes a CSV of path, label and probability.

python -m tf_ssl.predict --run_dir=DIR --data=SOURCE --output=F.csv
"""

import dataclasses
from pathlib import Path

from tf_ssl import command_line
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings
from tf_ssl.runs import finished, spreadsheet
from tf_ssl.settings import Settings, setting

COLUMNS = ("path", "label", "probability")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(Settings):
    """What to classify."""

    data: str = setting("An image, a folder of images at any depth, or tfds:NAME.")
    output: str = setting(
        "The CSV file to write. It replaces earlier predictions, and nothing else."
    )


def main(arguments: list[str]) -> int:
    groups = [finished.ClassifierChoice, PredictSettings, CacheSettings]
    values = command_line.parse(arguments, groups, __doc__)
    choice, settings = finished.ClassifierChoice.pick(values), PredictSettings.pick(values)
    runs, output = finished.open_runs(choice), Path(settings.output).expanduser()
    spreadsheet.check_output(output, COLUMNS)

    source, _ = command_line.open_and_start(lambda: sources.open_whole(settings.data), values)
    from tf_ssl.runs import prediction  # needs TensorFlow

    data, classes, probabilities, _ = prediction.predict(runs, source, choice.ten_crop, values)
    paths = (path for images in data.splits.values() for path in images.paths)
    labels = (data.class_names[index] for index in classes)
    spreadsheet.write(
        output, COLUMNS, zip(paths, labels, map("{:.6f}".format, probabilities), strict=True)
    )
    print(f"Wrote {len(classes):,} predictions to {output}")
    return 0


if __name__ == "__main__":
    command_line.run(main)
