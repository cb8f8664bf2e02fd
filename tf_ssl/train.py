"""Learns a model from images, scores it, and exports it.

  python -m tf_ssl.train --method=byol [--data=SOURCE] [--run_dir=DIR] [--flagfile=FILE]
  python -m tf_ssl.train --method=sla --data=SOURCE [--encoder=BYOL_RUN]

A flag shown without a value is chosen from the data and the hardware. The others show the papers'
values, which small images and small encoders may adjust. config.json records what a run used.
"""

import time

from tf_ssl import command_line
from tf_ssl.runs import settings


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    values = command_line.parse(arguments, settings.all_groups(), __doc__)
    values = settings.without_overridden(values, command_line.typed(arguments))
    values = settings.with_encoder_file(values)
    settings.check_request(values)

    # Imports wait for the checks before them, so that a mistake is reported at once.
    from tf_ssl.runs import request

    asked, hardware = command_line.open_and_start(lambda: request.make(values), values)
    from tf_ssl.runs import outcome, plan, training

    summary = training.train(plan.make(asked, hardware), began)
    print(outcome.describe(summary, asked.run_dir))
    return 1 if summary["diverged_at_step"] else 0


if __name__ == "__main__":
    command_line.run(main)
