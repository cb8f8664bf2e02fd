"""Goes from a folder of images and a few labels to an exported classifier, with the evidence.

  python -m tf_ssl.auto --data=SOURCE --labeled=SOURCE --minutes=N [--run_dir=DIR]

It embeds the images with DINOv2 and a ResNet-50, spreads the labels to the unlabelled ones, and
exports the classifier with an estimate of its accuracy. Run it again to resume, or with more
labels. Without any labels, it writes a page on which to give the first ones.
"""

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.workflows.auto.settings import AutoConfig
from tf_ssl.workflows.auto.stages import auto


@command_line.command
def main(arguments: list[str]) -> int:
    done = auto(AutoConfig.of(command_line.parse(arguments, [AutoConfig], __doc__)), Budget())
    command_line.show(done.finding, done.written)
    return 0


if __name__ == "__main__":
    command_line.run(main, command_line.RESUMABLE)
