"""Trains a small network to imitate a run, without labels. Run it again to resume.

  python -m tf_ssl.distill --run_dir=DIR --minutes=N --output=DIR2 [--encoder=NAME] [--max_mb=N]

The output is a run, which every other command takes. The student and its input size are chosen
from the data, unless you give them.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.runs import config
from tf_ssl.workflows.distill import DistillCommand, distill


@command_line.command
def main(arguments: list[str]) -> int:
    names = config.names_read_by("distill") - {"method", "teacher", *DistillCommand.fields()}
    groups: command_line.Groups = [DistillCommand, *config.all_groups(["distill"])]
    values = command_line.parse(arguments, groups, __doc__, names)
    asked = DistillCommand.pick(values)
    values = {name: value for name, value in values.items() if name != "output"}
    command_line.show(
        distill(values | {"teacher": asked.run_dir, "run_dir": asked.output}, Budget())[1]
    )
    return 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
