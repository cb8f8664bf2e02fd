"""Times the step of scripts/train_jax.py. Takes a JSON object of settings."""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

from sides import jax_step  # it must come before Keras, to choose the backend

# isort: split
import numpy as np

from sides import plain_folder
from sides.stopwatch import Stopwatch
from tf_ssl.networks.precision import computing_in


def main(seconds: float, **given: Any) -> None:
    images, labels = plain_folder.read(Path(given["data"]))
    config = jax_step.resolve(given, images.shape[1])
    model, state = jax_step.build(config, labels.max() + 1, steps=100_000)
    step, stopwatch = jax_step.compile_step(model, images, labels), Stopwatch(seconds)
    loss: Any = 0.0
    with computing_in(config.precision, model):
        for number in itertools.count():
            rows = np.random.default_rng(number).integers(len(images), size=config.batch_size)
            (state, loss), earlier = step(state, rows, number, 0.99), loss
            float(earlier)  # one step runs ahead, so that the device never waits
            if stopwatch.tick():
                break
    stopwatch.report(config.batch_size)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
