"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

python scripts/check_resume.py --kills=20 -- --method=byol --steps=400 [MORE TRAIN FLAGS]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tf_ssl.training.checkpoints import CheckpointFiles

CHECKPOINT_SECONDS = 0.1  # so short that many kills fall within a write


def start(flags: list[str], run_dir: Path) -> subprocess.Popen:
    own = [f"--run_dir={run_dir}", f"--checkpoint_seconds={CHECKPOINT_SECONDS}"]
    with run_dir.with_suffix(".log").open("a") as log:
        command = [sys.executable, "-m", "tf_ssl.train", *flags, *own]
        return subprocess.Popen(command, stdout=log, stderr=log)


def saved_batch(run_dir: Path) -> int:
    return max((int(path.stem[5:]) for path in run_dir.glob("checkpoints/*.npz")), default=-1)


def wait_for(batch: int, process: subprocess.Popen, run_dir: Path) -> None:
    while saved_batch(run_dir) < batch and process.poll() is None:
        time.sleep(0.01)


def finish(process: subprocess.Popen, run_dir: Path) -> None:
    if process.wait():
        sys.exit(f"The run failed:\n{run_dir.with_suffix('.log').read_text()}")


def ending(run_dir: Path) -> dict[str, Any]:
    """Returns what must not depend on the kills."""
    arrays = CheckpointFiles(run_dir / "checkpoints").newest() or {}
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {
        "weights and optimizer": {k: v.tobytes() for k, v in arrays.items() if "/" in k},
        "metrics.jsonl": [line | {"images_per_second": None} for line in lines],
        "scores": json.loads((run_dir / "summary.json").read_text())["after"],
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("flags", nargs="+", help="for tf_ssl.train, after --")
    options = parser.parse_args(arguments)
    rng = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        began, process = time.monotonic(), start(options.flags, whole)
        wait_for(0, process, whole)
        seconds_to_start = time.monotonic() - began
        finish(process, whole)
        last = saved_batch(whole)

        # A fifth of the kills fall in start-up, the last in the export, and the rest in training.
        targets = sorted(rng.randrange(1, last * 9 // 10) for _ in range(options.kills - 1))
        for number, target in enumerate([*targets, last], start=1):
            process = start(options.flags, broken)
            if number % 5 == 0 and target < last:
                time.sleep(rng.uniform(0, seconds_to_start))
            else:
                wait_for(max(target, min(saved_batch(broken) + 1, last)), process, broken)
                time.sleep(rng.uniform(0, 2 * CHECKPOINT_SECONDS))
            process.kill()
            if process.wait() >= 0:
                finish(process, broken)
                sys.exit(f"The run ended before kill {number}. Give it more steps.")
            print(f"Kill {number}: the newest checkpoint is of batch {saved_batch(broken)}")
        finish(start(options.flags, broken), broken)
        expected, actual = ending(whole), ending(broken)

    for name in expected:
        print(f"{name}: {'identical' if actual[name] == expected[name] else 'DIFFERENT'}")
    return 0 if actual == expected else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
