"""Trains one dense task from five starts with one recipe, and prints their scores as a row.

  python scripts/compare_starts.py --task=depth --data=FOLDER -- --steps=800 [MORE TRANSFER FLAGS]

BYOL and SimCLR see the task's training images. Run it again after an interruption: runs resume.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tf_ssl.methods.table import TASKS
from tf_ssl.networks.catalog import STOCK

# The method that goes first, if any, and the encoder that it starts from.
STARTS = {
    "Random": (None, "resnet18"),
    "BYOL": ("byol", "resnet18"),
    "SimCLR": ("simclr", "resnet18"),
    "ImageNet": (None, STOCK),
    "ImageNet, then BYOL": ("byol", STOCK),
}
_PRETRAINING = "--image_size=96", "--view_size=48", "--batch_size=32", "--evaluations=1"


def call(command: str, *flags: str) -> bytes:
    arguments = [sys.executable, "-m", f"tf_ssl.{command}", *flags]
    return subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout


def score(start: str, options: argparse.Namespace, flags: list[str]) -> float:
    (method, encoder), data = STARTS[start], f"--data={options.data}"
    folder = options.out / f"{options.task}-{Path(options.data).name}" / start.replace(", ", "_")
    if method:
        shared = f"--steps={options.pretraining_steps}", *_PRETRAINING
        run_dir = folder / "pretraining"
        call(
            "train",
            f"--method={method}",
            f"--encoder={encoder}",
            f"--run_dir={run_dir}",
            data,
            *shared,
        )
        encoder = str(run_dir)
    own = f"--task={options.task}", f"--encoder={encoder}", f"--output={folder / 'transfer'}"
    return json.loads(call("transfer", *own, data, "--evaluations=1", "--json", *flags))["score"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--task", choices=TASKS, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--pretraining_steps", type=int, default=500)
    parser.add_argument("--start", choices=STARTS, action="append", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/starts"))
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:cut])
    scores = {each: score(each, options, arguments[cut + 1 :]) for each in options.start or STARTS}
    print("| | " + " | ".join(scores) + " |\n|---|" + "---|" * len(scores))
    print(f"| {options.task} | " + " | ".join(f"{100 * s:.1f}" for s in scores.values()) + " |")


if __name__ == "__main__":
    main(sys.argv[1:])
