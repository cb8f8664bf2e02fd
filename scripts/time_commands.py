"""Times every command on small inputs, in units of the time that `import tensorflow` takes.

  python scripts/time_commands.py LABELLED SCRATCH

LABELLED has class subfolders of a few hundred small images. It also times the search for
near-duplicates at two sizes, to show how that grows.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tf_ssl.__main__ import COMMANDS
from tf_ssl.analysis.neighbours import near_duplicates


def seconds(*arguments: str, status: int = 0) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def main(data: Path, scratch: Path) -> None:
    scratch.mkdir()
    unit = min(seconds("-c", "import tensorflow") for _ in range(2))
    run, own, image = f"--run_dir={scratch}/run", f"--data={data}", next(data.glob("*/*"))
    cases = {
        "train, five steps of byol": f"train {own} --steps=5 --run_dir={scratch}/byol",
        "train, five steps of supervised": f"train {own} --steps=5 --method=supervised {run}",
        "predict, one image": f"predict {run} --data={image} --output={scratch}/p.csv",
        "embed": f"embed {run} {own} --output={scratch}/e.npz",
        "similar": f"similar {run} {own} --duplicates",
        "evaluate": f"evaluate {run} {own}",
        "audit": f"audit {run} --output={scratch}/a.csv",
        "export": f"export {run} --output={scratch}/saved",
    }
    times = {name: seconds("-m", "tf_ssl", *line.split()) for name, line in cases.items()}
    times["the slowest help"] = max(seconds("-m", "tf_ssl", name, "--help") for name in COMMANDS)
    mistakes = ["auto --data=none", "train --data=none", "tune --data=none --output=x.cfg"]
    mistakes += [
        f"{name} {run} --data=none --output={scratch}/x" for name in ("predict", "distill")
    ]
    times["the slowest mistyped path"] = max(
        seconds("-m", "tf_ssl", *line.split(), status=2) for line in mistakes
    )
    print(f"| | Seconds | Imports of {unit:.1f} s |\n|---|---|---|")
    for name, each in times.items():
        print(f"| {name} | {each:.1f} | {each / unit:.2f} |")

    for count in (40_000, 400_000):
        features = np.random.default_rng(0).standard_normal((count, 128), np.float32)
        features[:500] = features[500:1000] + 0.25 * features[:500]  # a cosine of 0.97
        began, groups = time.perf_counter(), near_duplicates(features, 0.9)
        print(f"{len(groups)} of 500 pairs among {count:,}: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
