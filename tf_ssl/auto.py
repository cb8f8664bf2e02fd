"""Goes from a folder of images and a few labels to an exported classifier, with the evidence.

  python -m tf_ssl.auto --data=SOURCE --labeled=SOURCE --minutes=N [--run_dir=DIR]

It continues pretraining a published network with BYOL, compares the result with that network and
with training from scratch, and exports the winner. Run it again to resume.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.report.outcome import describe_evaluation
from tf_ssl.workflows.auto import AutoConfig, auto


@command_line.command
def main(arguments: list[str]) -> int:
    done = auto(AutoConfig.of(command_line.parse(arguments, [AutoConfig], __doc__)), Budget())
    report = f"Report: {done.run_dir / 'report.html'}"
    command_line.show(describe_evaluation(done.comparison), done.exported, report)
    return 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
