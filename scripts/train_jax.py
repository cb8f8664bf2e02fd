"""Trains tf_ssl's models from its flag files on JAX, for a GPU that has no TensorFlow.

  python scripts/train_jax.py --flagfile=flags/byol_cifar10.cfg --data=CIFAR10 --run_dir=DIR

--data has train/ and test/ class folders of small square images, which all fit on the device.
The result is one JSON object: kNN accuracy at the last step, or the accuracy of each head.
Run it again to resume.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from sides import jax_step  # it must come before Keras, to choose the backend

# isort: split
import jax
import numpy as np
from sides import plain_folder

from tf_ssl import TargetEMA
from tf_ssl.cli import command_line
from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, as_flags, setting
from tf_ssl.data import sampling
from tf_ssl.evaluation import probes
from tf_ssl.networks.precision import computing_in
from tf_ssl.runs import config as configs

Split = tuple[np.ndarray, np.ndarray]  # images, labels


class CallSettings(Settings):
    """This call."""

    stop_after: float = setting("Seconds after which it saves and exits with 3.", 540.0, low=0)


class Scorer:
    def __init__(self, model: Any) -> None:
        def infer(trainable: list[Any], others: list[Any], images: Any) -> Any:
            with jax_step.holding(model, trainable, others):
                pixels = model.pixels(images)
                return model.infer_all(pixels) if model.label_count else model.encoder(pixels)

        self._infer, self._has_heads = jax.jit(infer), model.label_count

    def __call__(self, state: jax_step.State, scored: Split, bank: Split) -> dict[str, float]:
        def outputs(images: np.ndarray) -> Any:
            parts = [
                self._infer(*state[:2], images[i : i + 500]) for i in range(0, len(images), 500)
            ]
            return jax.tree.map(lambda *each: np.concatenate(each).astype(np.float32), *parts)

        scores = outputs(scored[0])
        if not self._has_heads:
            scores = {"knn": probes.knn(outputs(bank[0]), bank[1], scores, k=200)}
        return {name: float(np.mean(each.argmax(1) == scored[1])) for name, each in scores.items()}


def save(path: Path, progress: dict[str, Any], states: Any) -> None:
    with storage.replacing(path) as file:
        np.savez(file, *jax.tree.leaves(states), progress=json.dumps(progress))


def load(path: Path, progress: dict[str, Any], states: Any) -> tuple[dict[str, Any], Any]:
    with np.load(path) as arrays:
        saved, leaves = json.loads(arrays["progress"].item()), jax.tree.leaves(states)
        if saved["flags"] != progress["flags"]:
            raise UsageError(
                f"{path} is of a run with other flags or data. Choose a new --run_dir."
            )
        leaves = [jax.numpy.array(arrays[f"arr_{i}"]) for i in range(len(leaves))]
    return saved, jax.tree.unflatten(jax.tree.structure(states), leaves)


@command_line.command
def main(arguments: list[str]) -> int:
    began = time.monotonic()
    given = command_line.parse(arguments, [CallSettings, *configs.all_groups()], __doc__)
    stop_after = given.pop("stop_after", CallSettings.stop_after)
    given = configs.without_overridden(given, command_line.typed(arguments))
    if not ({"data", "run_dir"} <= set(given) and {"steps", "epochs"} & set(given)):
        raise UsageError("Give --data, --run_dir, and --steps or --epochs.")
    train, test = (plain_folder.read(Path(given["data"], split)) for split in ("train", "test"))
    config = jax_step.resolve(given, train[0].shape[1])
    seed, size, keeps_best = config.seed, config.batch_size, config.keep_best
    validation = train[0][:0], train[1][:0]
    if keeps_best or config.entry.family == "classification":
        quota = np.round(config.held_out * np.bincount(train[1]))[train[1]]
        held = sampling.rank_in_class(train[1], np.random.default_rng(seed)) < quota
        train, validation = ((train[0][part], train[1][part]) for part in (~held, held))
    steps = config.steps or math.ceil(config.epochs * (len(train[1]) // size))

    model, state = jax_step.build(config, train[1].max() + 1, steps)
    step, score = jax_step.compile_step(model, *train), Scorer(model)
    tau, order = (
        TargetEMA(getattr(config.method_settings, "target_decay", 1), steps).tau,
        sampling.Order(seed, len(train[1]), size),
    )
    flags = as_flags(config.replace(data="", run_dir="").as_dict())
    progress: dict[str, Any] = {"flags": [*sorted(flags), len(train[1])], "step": 0, "seconds": 0}
    best = jax.device_get(state) if keeps_best else None
    (path := Path(config.run_dir, "state.npz")).parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        progress, (state, best) = load(path, progress, (state, best))

    earlier_seconds, saved_at = progress["seconds"], time.monotonic()
    with computing_in(config.precision, model):
        for number in range(progress["step"], steps):
            state, loss = step(state, order.rows(number), number, tau(number))
            progress["step"], now = number + 1, time.monotonic()
            is_last, is_late = number + 1 == steps, now - began > stop_after
            if is_last or (number + 1) % max(steps // config.evaluations, 1) == 0:
                scores = score(state, validation, train) if keeps_best else {}
                if scores and max(scores.values()) >= progress.get("best", 0):
                    progress["best"], best = max(scores.values()), jax.tree.map(np.array, state)
                print(f"step {number + 1}/{steps}, loss {loss:.3f} {scores}", file=sys.stderr)
            if is_last or is_late or now - saved_at > config.checkpoint_seconds:
                jax.block_until_ready(state)
                progress["seconds"] = earlier_seconds + (saved_at := time.monotonic()) - began
                save(path, progress, (state, best))
            if is_late and not is_last:
                print(f"Saved at step {number + 1}/{steps}. Run it again.", file=sys.stderr)
                return 3
    result = Scorer(model)(best or state, test, train)  # a new one, which computes in float32
    print(json.dumps(result | {"steps": steps, "seconds": progress["seconds"]}))
    return 0


if __name__ == "__main__":
    command_line.run(main)
