"""Trains a head for masks, boxes or depth on a run's encoder, scores it and exports it.

  python -m tf_ssl.transfer --run_dir=DIR --data=SOURCE --task=segmentation|detection|depth

Run it again to resume. A flag shown without a value is chosen from the data and the hardware.
"""

import json
from typing import Any

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.methods.table import TASKS
from tf_ssl.report import outcome
from tf_ssl.runs import config
from tf_ssl.runs.request import NAMES_IN_A_TRANSFER
from tf_ssl.training import cluster
from tf_ssl.workflows.train import TransferSettings, train, transfer_as_training


def parse(arguments: list[str]) -> dict[str, Any]:
    names = set().union(*map(config.names_read_by, TASKS)) - {"method", *TransferSettings.fields()}
    return command_line.parse(
        arguments, [TransferSettings, *config.all_groups(TASKS)], __doc__, names
    )


@command_line.command
def main(arguments: list[str]) -> int:
    values = parse(arguments)
    given = config.without_overridden(transfer_as_training(values), command_line.typed(arguments))
    with command_line.reworded(lambda text: command_line.with_flags(text, NAMES_IN_A_TRANSFER)):
        run_dir, summary = train(given, Budget())
    if cluster.place().is_chief:
        text = command_line.with_flags(outcome.describe(summary, run_dir))
        as_json = TransferSettings.pick(values).json
        print(json.dumps({"run_dir": str(run_dir), **summary}) if as_json else text)
    return 1 if summary["diverged_at_step"] else 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
