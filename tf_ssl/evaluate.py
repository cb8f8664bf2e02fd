"""Scores a finished classifier, or an ensemble of several, on labelled images.

python -m tf_ssl.evaluate --run_dir=DIR [--run_dir=DIR ...] --data=SOURCE [--ten_crop] [--json]
"""

import dataclasses
import json

from tf_ssl import command_line
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings
from tf_ssl.errors import UsageError
from tf_ssl.runs import directory, finished, messages
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    """What to score."""

    data: str = setting("Class subfolders, or tfds:NAME. If it has splits: test, or else val.")
    protocol: str = setting("What to measure.", "accuracy", choices=("accuracy",))
    json: bool = setting("Print the result as one JSON object.", False)


def main(arguments: list[str]) -> int:
    groups = [finished.ClassifierChoice, EvaluateSettings, CacheSettings]
    values = command_line.parse(arguments, groups, __doc__)
    choice, settings = finished.ClassifierChoice.pick(values), EvaluateSettings.pick(values)
    runs = finished.open_runs(choice)

    source, _ = command_line.open_and_start(lambda: sources.open_held_out(settings.data), values)
    from tf_ssl.runs import prediction  # needs TensorFlow

    data, classes, _, trained_on = prediction.predict(runs, source, choice.ten_crop, values)
    (images,) = data.splits.values()
    messages.report_unknown(data.unknown_classes)
    labeled = images.labels >= 0
    if not labeled.any():
        raise UsageError(f"{settings.data} has no subfolder named after one of the run's classes.")
    hits, copies = (classes == images.labels)[labeled & ~trained_on], int(sum(labeled & trained_on))
    if not len(hits):
        raise UsageError(f"The run was trained on every image in {settings.data}. Give other ones.")
    messages.report_copies(copies)

    result = {
        "protocol": settings.protocol,
        "score": float(hits.mean()),
        "images": len(hits),
        "copies_of_training_images": copies,
        "data": settings.data,
        "runs": [{"run_dir": str(run.path), "head": run.head} for run in runs],
        "ten_crop": choice.ten_crop,
        "unknown_classes": data.unknown_classes,
        "skipped": data.skipped,
    }
    print(
        json.dumps(result) if settings.json else f"Top-1: {hits.mean():.2%} of {len(hits):,} images"
    )
    directory.add_evaluation(runs[0].path, settings.protocol, result)
    return 0


if __name__ == "__main__":
    command_line.run(main)
