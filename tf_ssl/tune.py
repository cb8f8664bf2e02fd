"""Searches for the augmentation that suits your images, with short runs, and writes a flag file.

  python -m tf_ssl.tune --data=SOURCE --minutes=N --output=F.cfg
  python -m tf_ssl.train --data=SOURCE --flagfile=F.cfg

The default views are always tried. A flag of the views that you give stays as it is. Run it again
to resume.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.runs.config import PretrainingConfig
from tf_ssl.workflows.tune import OF_TRIALS, TuneSettings, tune


@command_line.command
def main(arguments: list[str]) -> int:
    values = command_line.parse(arguments, [TuneSettings, PretrainingConfig], __doc__, OF_TRIALS)
    command_line.show(*tune(values, Budget()))
    return 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
