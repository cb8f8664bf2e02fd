"""Scores a finished run on labelled images, and keeps any classifier that it fits.

python -m tf_ssl.evaluate --run_dir=DIR --data=SOURCE [--protocol=NAME] [--json]

accuracy  the classifier that the run has, or an ensemble of several runs'
knn       a weighted vote of the nearest training images
logistic  logistic regression on the frozen encoder
linear    a dense layer on the frozen encoder, by SGD on augmented images
finetune  the whole encoder, plain or with --sla
compare   the run against training from scratch and a stock network; keeps the winner
fewshot   episodes of a few classes, each learned from a few examples
"""

import json

from tf_ssl.cli import command_line
from tf_ssl.core.budget import Budget
from tf_ssl.report.outcome import describe_evaluation
from tf_ssl.workflows.evaluate import evaluate
from tf_ssl.workflows.protocol_settings import EvaluateConfig, without_overridden


@command_line.command
def main(arguments: list[str]) -> int:
    values = command_line.parse(arguments, [EvaluateConfig], __doc__)
    config = EvaluateConfig.of(without_overridden(values, command_line.typed(arguments)))
    result = evaluate(config, Budget())
    print(
        json.dumps(result) if config.json else command_line.with_flags(describe_evaluation(result))
    )
    return 0


if __name__ == "__main__":
    command_line.run(main)
