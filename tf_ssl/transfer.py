"""Trains a head for masks, boxes or depth on a run's encoder, scores it and exports it.

  python -m tf_ssl.transfer --run_dir=DIR --data=SOURCE --task=segmentation|detection|depth

Run it again to resume. A flag shown without a value is chosen from the data and the hardware.
"""

import dataclasses
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl import command_line, train
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import TASKS
from tf_ssl.runs import cluster, directory, request, settings
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferSettings(Settings):
    """From where, and to what."""

    task: str = setting("What to predict.", choices=TASKS)
    run_dir: str | None = setting("The run whose encoder is used. Or give --encoder.", None)
    output: str | None = setting(
        "Where the results go: a new or empty folder, or a transfer to resume. By default, under "
        "the run's transfers/.",
        None,
    )
    json: bool = setting("Print the result as one JSON object.", False)


def all_groups() -> list[type[Settings]]:
    return [TransferSettings, *settings.all_groups(TASKS)]


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    values = command_line.parse(arguments, all_groups(), __doc__)
    given = settings.without_overridden(as_training(values), command_line.typed(arguments))
    try:
        run_dir, summary = train.run(given, began)
    except UsageError as error:  # training has other names for these two
        message = str(error).replace("--method", "--task").replace("--run_dir", "--output")
        raise UsageError(message) from error
    from tf_ssl.runs import outcome

    if cluster.place().is_chief:
        result = {"run_dir": str(run_dir), **summary}
        print(json.dumps(result) if values.get("json") else outcome.describe(summary, run_dir))
    return 1 if summary["diverged_at_step"] else 0


def as_training(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of the training run that a transfer is."""
    asked = TransferSettings.pick(values)
    given = {name: value for name, value in values.items() if name not in vars(asked)}
    given |= {"method": asked.task} | ({"run_dir": asked.output} if asked.output else {})
    if "data" not in given:
        raise UsageError("--data is missing. Give a folder of annotated images.")
    if (asked.run_dir is None) == ("encoder" not in given):
        raise UsageError("Give either --run_dir, for a run's encoder, or --encoder.")
    if asked.run_dir is None:
        return given
    source = Path(asked.run_dir).expanduser()
    if directory.read_config(source) is None:
        raise UsageError(f"{source} is no run. Give --run_dir a folder that tf_ssl.train wrote.")
    if asked.output is None:
        given["run_dir"] = str(source / directory.TRANSFERS / request.default_path(given).name)
        if directory.read_config(Path(given["run_dir"])):
            return given  # it has its own copy of the encoder, wherever the run lies now
    return given | {"encoder": str(source.absolute())}


if __name__ == "__main__":
    command_line.run(main, after_a_stop="Run the same command again to go on.")
