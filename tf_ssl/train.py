"""Learns a model from images, scores it, and exports it. Run it again to resume.

  python -m tf_ssl.train --method=byol [--data=SOURCE] [--run_dir=DIR] [--flagfile=FILE]
  python -m tf_ssl.train --method=sla --data=SOURCE [--encoder=BYOL_RUN]

A flag shown without a value is chosen from the data and the hardware. The others show the papers'
values, which small images and small encoders may adjust. config.json records what a run used.
"""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl import command_line, storage
from tf_ssl.runs import cluster, directory, request, settings


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    given = command_line.parse(arguments, settings.all_groups(), __doc__)
    run_dir, summary = run(settings.without_overridden(given, command_line.typed(arguments)), began)
    from tf_ssl.runs import outcome

    if cluster.place().is_chief:
        print(outcome.describe(summary, run_dir))
    return 1 if summary["diverged_at_step"] else 0


def run(given: Mapping[str, Any], began: float) -> tuple[Path, dict[str, Any]]:
    """Starts or resumes the run that the flags describe, and returns its folder and summary."""
    asked = request.make(given)
    # Imports wait for the checks before them, so that a mistake is reported at once.
    from tf_ssl.runs import inputs
    from tf_ssl.runs.messages import say

    if asked.config and (summary := directory.read_summary(asked.run_dir)):
        if not given.keys().isdisjoint(request.SOURCES):
            inputs.read(inputs.open_sources(asked.values), asked.values["decoded_side"], asked)
        say(f"{asked.run_dir} is already finished. Nothing was changed.")
        return asked.run_dir, summary

    if (place := cluster.place()).is_chief:
        directory.check_writable(asked.run_dir)
    with storage.claimed(asked.run_dir) if place.is_chief else contextlib.nullcontext():
        asked = request.make(given)  # another process may have had the folder until just now
        values = asked.values
        if place.workers > 1:
            say(f"Waiting for all {place.workers} workers of TF_CONFIG.")
        listed, hardware = command_line.open_and_start(
            lambda: inputs.open_sources(values),
            values,
            workers=place.workers,
            batch_size=values["batch_size"] // values["accumulate"] if asked.config else None,
        )
        from tf_ssl.runs import plan, training

        return asked.run_dir, training.train(plan.make(asked, listed, hardware), began)


if __name__ == "__main__":
    command_line.run(main, after_a_stop="Run the same command again to go on.")
