"""Times the commands and the Python calls, in units of the time that `import tensorflow` takes.

  python scripts/time_commands.py SCRATCH LABELLED [LABELLED ...]

Each LABELLED has class subfolders, and gives a column. The first command decodes it into an empty
cache. The search for near-duplicates is also timed at two sizes, to show how it grows.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tf_ssl
from tf_ssl.__main__ import COMMANDS
from tf_ssl.analysis.neighbours import near_duplicates


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def python(*arguments: str, status: int = 0) -> float:
    def call() -> None:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if done.returncode != status:
            sys.exit(done.stderr)

    return seconds(call)


def commands(data: Path, scratch: Path) -> dict[str, float]:
    run, own, image = f"--run_dir={scratch}/run", f"--data={data}", next(data.glob("*/*"))
    cases = {
        "train, five steps of supervised": f"train {own} --steps=5 --method=supervised {run}",
        "train, five steps of byol": f"train {own} --steps=5 --run_dir={scratch}/byol",
        "predict, one image": f"predict {run} --data={image} --output={scratch}/p.csv",
        "embed": f"embed {run} {own} --output={scratch}/e.npz",
        "similar": f"similar {run} {own} --duplicates",
        "evaluate": f"evaluate {run} {own}",
        "audit": f"audit {run} --output={scratch}/a.csv",
        "export": f"export {run} --output={scratch}/saved",
    }
    return {name: python("-m", "tf_ssl", *line.split()) for name, line in cases.items()}


def calls(data: Path, scratch: Path) -> dict[str, float]:
    """TensorFlow is loaded already."""
    model, image = tf_ssl.load(scratch / "run"), next(data.glob("*/*"))
    short: dict[str, Any] = {"method": "supervised", "steps": 5, "verbose": False}
    cases: dict[str, Callable[[], Any]] = {
        "fit(), five steps": lambda: tf_ssl.fit(data, run_dir=scratch / "fit", **short),
        "load() and predict(), one image": lambda: tf_ssl.load(scratch / "run").predict(image),
        "predict(), all": lambda: model.predict(data),
        "predict(), one image again": lambda: model.predict(image),
        "embed()": lambda: model.embed(data),
        "evaluate()": lambda: model.evaluate(data),
        "export()": lambda: model.export(scratch / "exported"),
    }
    return {name: seconds(call) for name, call in cases.items()}


def refusals(scratch: Path) -> dict[str, float]:
    mistakes = ["auto --data=none", "train --data=none", "tune --data=none --output=x.cfg"]
    mistakes += [
        f"{name} --run_dir={scratch}/run --data=none --output={scratch}/x"
        for name in ("predict", "distill")
    ]
    return {
        "help": max(python("-m", "tf_ssl", name, "--help") for name in COMMANDS),
        "mistyped path": max(python("-m", "tf_ssl", *each.split(), status=2) for each in mistakes),
    }


def main(scratch: Path, *folders: Path) -> None:
    scratch.mkdir()
    os.environ["XDG_CACHE_HOME"] = str(scratch.absolute() / "cache")
    unit = min(python("-c", "import tensorflow") for _ in range(2))
    places = [(data, scratch / str(i)) for i, data in enumerate(folders)]
    columns = [commands(*each) | calls(*each) for each in places]

    def text(took: float) -> str:
        return f"{took:.2f} ({took / unit:.2f})"

    print(f"| Seconds (imports of {unit:.1f} s) | {' | '.join(map(str, folders))} |")
    print("|---" * (1 + len(folders)) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(text(column[name]) for column in columns)} |")
    for name, took in refusals(places[0][1]).items():
        print(f"The slowest {name}: {text(took)}")

    for count in (40_000, 400_000):
        features = np.random.default_rng(0).standard_normal((count, 128), np.float32)
        features[:500] = features[500:1000] + 0.25 * features[:500]  # a cosine of 0.97
        began, groups = time.perf_counter(), near_duplicates(features, 0.9)
        print(f"{len(groups)} of 500 pairs among {count:,}: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
