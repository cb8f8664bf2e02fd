"""Classifies images with a finished run, and writes a CSV of labels, probabilities and doubts.

  python -m tf_ssl.predict --run_dir=DIR --data=SOURCE --output=F.csv [--support=FOLDER]

A transfer gives a CSV of boxes, or a folder of masks or depth maps.
"""

from tf_ssl.cli import command_line, predictions
from tf_ssl.workflows import use


@command_line.command
def main(arguments: list[str]) -> int:
    config = use.PredictConfig.of(command_line.parse(arguments, [use.PredictConfig], __doc__))
    print(predictions.write(use.open_for_prediction(config), config))
    return 0


if __name__ == "__main__":
    command_line.run(main)
