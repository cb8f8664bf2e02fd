"""Writes a run's classifier, or else its encoder, as a file to ship, and checks that file.

python -m tf_ssl.export --run_dir=DIR --format=saved_model|litert|onnx --output=PATH [--int8]
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_ssl import command_line, storage
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings
from tf_ssl.errors import UsageError
from tf_ssl.outputs import Output, OverwriteSettings
from tf_ssl.runs import finished, use_settings
from tf_ssl.settings import setting
from tf_ssl.shipping import marks, transfers


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(OverwriteSettings):
    """What to write."""

    run_dir: str = setting("A finished run.")
    format: str = setting(
        "litert and onnx need the extras of those names.", "saved_model", choices=marks.FORMATS
    )
    output: str = setting("The file or folder to write.")
    int8: bool = setting(
        "For litert: 8-bit weights and activations, at a quarter of the size.", False
    )
    embedding: bool = setting("Write the run's encoder even if it has a classifier.", False)
    data: str | None = setting(
        "Images to check the file on, and to fit int8's ranges to. By default, the model's own.",
        None,
    )


def main(arguments: list[str]) -> int:
    groups = [
        ExportSettings,
        use_settings.SupportSettings,
        finished.ClassifierChoice,
        CacheSettings,
    ]
    print(run(command_line.parse(arguments, groups, __doc__)))
    return 0


def run(values: Mapping[str, Any]) -> str:
    """Returns what was written, and how it was checked."""
    settings, choice = ExportSettings.pick(values), finished.ClassifierChoice.pick(values)
    opened = finished.open_run(settings.run_dir, or_transfer=True)
    marks.check_installed(settings.format)
    output = Output(settings.output, settings.overwrite, is_folder=settings.format == "saved_model")
    if "task" in opened.summary:
        use_settings.check_transfer(opened, values, ["format"])
        command_line.open_and_start(lambda: None, {})
        return transfers.copy_saved_model(opened, settings.format, output)
    is_chosen = choice != finished.ClassifierChoice()
    if settings.int8 and settings.format != "litert":
        raise UsageError("--int8 is read only with --format=litert. Give both or neither.")
    if settings.embedding and is_chosen:
        raise UsageError("--embedding writes no classifier. Leave out --classifier and --head.")
    has_classifier = is_chosen or (opened.classifier_folders() and not settings.embedding)
    if support := values.get("support") and sources.open_source(values["support"]):
        use_settings.check_support(values)
    kept = finished.open_classifier(opened, choice) if has_classifier and not support else None

    data = (
        settings.data
        or values.get("support")
        or (kept.card.data if kept else opened.config["data"])
    )
    if not (settings.data or sources.exists(data)):
        if settings.int8:
            raise UsageError(
                f"--int8 needs images like the model's own, and {data} is gone. Give --data."
            )
        data = None
    source, _ = command_line.open_and_start(
        lambda: sources.open_source(data) if data else None, {"data": data or ""}
    )
    from tf_ssl.protocols import few_shot  # needs TensorFlow
    from tf_ssl.shipping import checked

    with storage.scratch() as folder:
        kept = few_shot.from_support(opened, support, folder, values) if support else kept
        finding = checked.write(
            opened, kept, settings.format, output, source, settings.int8, values
        )
    return f"Wrote {kept.card.description if kept else 'the encoder'} to {output.path}\n{finding}"


if __name__ == "__main__":
    command_line.run(main)
