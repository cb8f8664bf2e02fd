"""Learns a model from images, scores it, and exports it. Run it again to resume.

  python -m tf_ssl.train --method=byol [--data=SOURCE] [--run_dir=DIR] [--flagfile=FILE]
  python -m tf_ssl.train --method=sla --data=SOURCE [--encoder=BYOL_RUN]

A flag shown without a value is chosen from the data and the hardware. The others show the papers'
values, which small images and small encoders may adjust. config.json records what a run used.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.report import outcome
from tf_ssl.runs import config
from tf_ssl.training import cluster
from tf_ssl.workflows.train import train


@command_line.command
def main(arguments: list[str]) -> int:
    given = command_line.parse(arguments, config.all_groups(), __doc__)
    given = config.without_overridden(given, command_line.typed(arguments))
    run_dir, summary = train(given, Budget())
    if cluster.place().is_chief:
        command_line.show(outcome.describe(summary, run_dir))
    return 1 if summary["diverged_at_step"] else 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
