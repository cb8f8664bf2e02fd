"""Goes from a folder of images and a few labels to an exported classifier, with the evidence.

  python -m tf_ssl.auto --data=SOURCE --labeled=SOURCE --minutes=N [--run_dir=DIR]

It goes on with BYOL from a pretrained network, compares the result with that network and with
training from scratch, and exports the winner. Run it again to resume.
"""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl import command_line, evaluate, export, train
from tf_ssl.data import sources, splits
from tf_ssl.data.listing import Source
from tf_ssl.data.settings import CacheSettings
from tf_ssl.errors import UsageError
from tf_ssl.networks import catalog
from tf_ssl.outputs import Output, OverwriteSettings
from tf_ssl.protocols import outcome
from tf_ssl.runs import directory, finished, request
from tf_ssl.runs.messages import say
from tf_ssl.settings import setting
from tf_ssl.shipping import marks

_SHARE_FOR_PRETRAINING = 0.45
_MINUTES_FOR_EXPORT = 0.25
_SUFFIXES = {"saved_model": "", "litert": ".tflite", "onnx": ".onnx"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoSettings(OverwriteSettings):
    """Images, labels and time."""

    data: str = setting("Your images, with labels or without: a folder, a CSV file or tfds:NAME.")
    labeled: str | None = setting(
        "The labelled ones: class subfolders, or a CSV file. By default, those in --data.", None
    )
    minutes: float = setting("The time for all of it.", 15.0, low=0.01)
    run_dir: str | None = setting("Where the results go. By default, under runs/.", None)
    encoder: str = setting("The network to start from, as for tf_ssl.train.", catalog.STOCK)
    image_size: int | None = setting(
        "Side of its input. On a CPU the default is at most 128; detail costs time.",
        None,
        low=4,
        high=4096,
    )
    format: str = setting("Of the export.", "saved_model", choices=marks.FORMATS)
    group_by: str = setting("Images that belong together, as for tf_ssl.train.", "auto")
    seed: int = setting("Fixes splits and training.", 0, low=0, high=2**31 - 1)


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    values = command_line.parse(arguments, [AutoSettings, CacheSettings], __doc__)
    settings = AutoSettings.pick(values)
    cache = {name: value for name, value in values.items() if name in vars(CacheSettings())}
    labeled = settings.labeled or settings.data
    marks.check_installed(settings.format)
    source, hardware = command_line.open_and_start(lambda: sources.open_source(labeled), values)
    if len(set(source.splits["train"].class_names) - {None}) < 2:
        raise UsageError(
            f"{labeled} has one class or none. Give --labeled a folder with a subfolder for each "
            "class, or a CSV file of paths and labels."
        )

    flags = {name: value for name, value in values.items() if name not in ("format", "overwrite")}
    flags["minutes"] = round(_SHARE_FOR_PRETRAINING * settings.minutes, 4)
    flags["held_out"] = splits.SHARE_OF_FEW_LABELS
    asked = request.make(flags)
    if not asked.config:
        flags = _with_start(flags, settings, sources.typical_side(source), hardware.on_gpu)
    run_dir, summary = train.run(flags | {"run_dir": str(asked.run_dir)}, began)
    say(f"Pretraining: {summary['verdict']}.")

    result = _own_comparison(run_dir, labeled, source)
    if result is None:
        comparison = {"protocol": "compare", "run_dir": [str(run_dir)], "data": labeled, **cache}
        comparison["minutes"] = max(settings.minutes - _MINUTES_FOR_EXPORT, 0.01)
        result = evaluate.run(comparison, began)
    default = finished.open_classifier(finished.open_run(run_dir), finished.ClassifierChoice())
    result["is_default"] = default.folder.name == result["classifier"]
    output = Path(run_dir, "export" + _SUFFIXES[settings.format])
    try:
        Output(output, settings.overwrite, is_folder=settings.format == "saved_model")
    except UsageError:
        exported = f"{output} stays as it is. Give --overwrite to export the winner again."
    else:
        chosen: dict[str, Any] = {"format": settings.format, "classifier": result["classifier"]}
        chosen |= {"output": str(output), "overwrite": settings.overwrite}
        exported = export.run({"run_dir": str(run_dir), **chosen, **cache})
    print(outcome.describe(result), exported, f"Report: {run_dir / 'report.html'}", sep="\n")
    return 0


def _own_comparison(run_dir: Path, labeled: str, source: Source) -> dict[str, Any] | None:
    """Returns the first comparison on these labels. Later ones are the user's own trials."""
    run = finished.open_run(run_dir)
    names = {finished.lasting_name(labeled), run.config["labeled"] or run.config["data"]}
    labels = set().union(*(map(sources.labels_in, set(source.splits["train"].class_names))))
    for result in directory.read_evaluations(run_dir).values():
        folder = run_dir / "classifiers" / str(result.get("classifier"))
        if result["protocol"] == "compare" and result["data"] in names and folder.is_dir():
            choice = finished.ClassifierChoice(classifier=folder.name)
            card = finished.open_classifier(run, choice).card
            if card.is_multi_label or labels.issuperset(card.class_names):
                return result
    return None


def _with_start(
    flags: Mapping[str, Any], settings: AutoSettings, side: int, on_gpu: bool
) -> dict[str, Any]:
    """Adds the encoder and its size; or leaves them to `train`, if the weights cannot be had."""
    from tf_ssl.networks import pretrained
    from tf_ssl.runs import defaults

    if not catalog.is_published(settings.encoder):
        return dict(flags)
    try:
        pretrained.pretrained(settings.encoder)
    except pretrained.Unavailable as error:
        if "encoder" in flags:
            raise
        say(f"Starting from scratch, as the pretrained weights cannot be had. {error}")
        return dict(flags)
    size = defaults.image_size(settings.encoder, side if on_gpu else min(side, 128), on_gpu)
    return {"encoder": settings.encoder, "image_size": size, **flags}


if __name__ == "__main__":
    command_line.run(main, after_a_stop="Run the same command again to go on.")
