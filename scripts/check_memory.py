"""Measures how start-up and memory grow with the number of files, and memory with the epochs.

python scripts/check_memory.py files SCRATCH_FOLDER [--counts 50000 500000]
python scripts/check_memory.py epochs SCRATCH_FOLDER

Linux only. Memory is the process's own (RssAnon), which leaves out mapped files.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(folder: Path, count: int) -> Path:
    """Writes JPEG files of 32 pixels in ten classes, unless an earlier call has."""
    rng = np.random.default_rng(0)
    if not (folder / ".written").exists():
        for i in range(count):
            path = folder / f"class_{i % 10}" / f"photo_2024_{i:08}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)).save(path)
        (folder / ".written").touch()
    return folder


def watch(work: Path, *flags: str) -> Iterator[tuple[float, float, int]]:
    """Trains, and yields the seconds, the megabytes and the last logged step, 20 times a second."""
    own = [f"--run_dir={work / 'run'}", f"--cache_dir={work / 'cache'}"]
    command, began = [sys.executable, "-m", "tf_ssl.train", *flags, *own], time.monotonic()
    log = work / "run" / "metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            if kilobytes := re.search(r"RssAnon:\s*(\d+)", status):
                step = json.loads(lines[-1])["step"] if lines else -1
                yield time.monotonic() - began, int(kilobytes[1]) / 1000, step
            time.sleep(0.05)
    if process.returncode:
        sys.exit("The run failed.")


def by_files(scratch: Path, counts: list[int]) -> None:
    for count in counts:
        data = write_images(scratch / f"images-{count}", count)
        with tempfile.TemporaryDirectory(dir=scratch) as work:
            for cache in ("empty", "filled"):
                samples = list(watch(Path(work), f"--data={data}", "--steps=20", "--evaluations=1"))
                seconds = next(seconds for seconds, _, step in samples if step >= 0)
                peak = max(megabytes for _, megabytes, _ in samples)
                print(f"{count:,} files, cache {cache}: start-up {seconds:.0f} s, {peak:,.0f} MB")
                Path(work, "run").rename(Path(work, cache))


def by_epochs(scratch: Path) -> None:
    data, batch_size = write_images(scratch / "images-2000", 2000), 80
    steps_per_epoch = 1600 // batch_size  # a fifth is held out
    with tempfile.TemporaryDirectory(dir=scratch) as work:
        flags = [f"--data={data}", f"--batch_size={batch_size}", "--epochs=32", "--evaluations=16"]
        samples = list(watch(Path(work), *flags, "--checkpoint_seconds=1"))
    for epochs in (5, 30):
        peak = max(size for _, size, step in samples if step == epochs * steps_per_epoch)
        print(f"After {epochs} epochs: {peak:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("growth", choices=("files", "epochs"))
    parser.add_argument("scratch", type=Path, help="keeps the generated images")
    parser.add_argument("--counts", type=int, nargs="+", default=[50_000, 500_000])
    options = parser.parse_args()
    if options.growth == "files":
        by_files(options.scratch, options.counts)
    else:
        by_epochs(options.scratch)
