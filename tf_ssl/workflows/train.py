"""Starts or resumes a training run, or a transfer to a dense task."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl.core import storage
from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.settings import Settings, setting
from tf_ssl.methods.table import FROZEN, TASKS
from tf_ssl.runs import directory, request
from tf_ssl.runs.config import SOURCES, RunConfig
from tf_ssl.training import cluster


class TransferSettings(Settings):
    """From where, and to what."""

    task: str = setting("What to predict.", choices=TASKS, required=True)
    run_dir: str | None = setting("The run whose encoder is used. Or give `encoder`.")
    output: str | None = setting(
        "Where the results go: a new or empty folder, or a transfer to resume. By default, under "
        "the run's transfers/."
    )
    data: str = setting("A folder of images with their annotations.", required=True)
    json: bool = setting("Print the result as one JSON object.", False)


def train(given: Mapping[str, Any], budget: Budget) -> tuple[Path, dict[str, Any]]:
    """Returns the folder and the summary of the run that the settings describe."""
    asked = request.make(given)
    # Imports wait for the checks before them, so that a mistake is reported at once.
    from tf_ssl.tasks import inputs

    if asked.stored and asked.config.method == FROZEN:
        raise UsageError(
            f"{asked.run_dir} is a run of tf_ssl.auto. Give it as the `encoder` instead."
        )
    if asked.stored and (summary := directory.read_summary(asked.run_dir)):
        if not given.keys().isdisjoint(SOURCES):
            inputs.read(inputs.open_sources(asked.config), asked.config, asked)
        log.info(f"{asked.run_dir} is already finished. Nothing was changed.")
        return asked.run_dir, summary

    if (place := cluster.place()).is_chief:
        directory.check_writable(asked.run_dir)
    with storage.claimed(asked.run_dir) if place.is_chief else contextlib.nullcontext():
        asked = request.make(given)  # another process may have had the folder until just now
        if place.workers > 1:
            log.info(f"Waiting for all {place.workers} workers of TF_CONFIG.")
        task = make_task(asked, place.workers)
        from tf_ssl.tasks import loop

        return asked.run_dir, loop.train(task, budget)


def make_task(asked: request.Request, workers: int = 1) -> Any:
    """Opens the data, starts TensorFlow, and returns the `Task`."""
    from tf_ssl.tasks import inputs

    config: RunConfig = asked.config
    listed, devices = cluster.open_and_start(
        lambda: inputs.open_sources(config, is_new=asked.stored is None),
        [getattr(config, name, None) for name in SOURCES],
        config.devices,
        workers=workers,
        batch_size=config.batch_size // config.accumulate if asked.stored else None,
    )
    from tf_ssl.tasks import factory

    return factory.make(asked, listed, devices)


def transfer_as_training(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of the training run that a transfer is."""
    asked = TransferSettings.pick(values)
    given = {name: value for name, value in values.items() if name not in asked.fields()}
    given |= {"method": asked.task, "data": asked.data}
    given |= {"run_dir": asked.output} if asked.output else {}
    if (asked.run_dir is None) == ("encoder" not in given):
        raise UsageError("Give either `run_dir`, for a run's encoder, or `encoder`.")
    if asked.run_dir is None:
        return given
    source = Path(asked.run_dir).expanduser()
    if directory.read_config(source) is None:
        raise UsageError(f"{source} is no run. Give `run_dir` a folder that tf_ssl.train wrote.")
    if asked.output is None:
        given["run_dir"] = str(
            folder := source / directory.TRANSFERS / request.default_path(given).name
        )
        if directory.read_config(folder):
            return given  # it has its own copy of the encoder, wherever the run lies now
    return given | {"encoder": str(source.absolute())}
