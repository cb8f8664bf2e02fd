"""Goes from a folder of images and a few labels to an exported classifier, with the evidence.

  python -m tf_ssl.auto --data=SOURCE --labeled=SOURCE --minutes=N [--run_dir=DIR]

It embeds the images with DINOv2 and a ResNet-50, spreads the labels to the unlabelled ones, and
exports the classifier with an estimate of its accuracy. Run it again to resume.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.workflows.auto.stages import AutoConfig, auto


@command_line.command
def main(arguments: list[str]) -> int:
    done = auto(AutoConfig.of(command_line.parse(arguments, [AutoConfig], __doc__)), Budget())
    report = f"Report: {done.run_dir / 'report.html'}"
    command_line.show(done.finding, done.exported, report)
    return 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
