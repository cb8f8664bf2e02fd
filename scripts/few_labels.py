"""Sets `tf_ssl.auto` against twenty lines of DINOv2 and scikit-learn, on sets with few labels.

  python scripts/few_labels.py FOLDER [FOLDER ...] [--minutes=5] [--out=runs/few_labels]

Each folder holds pool/ without labels, and labelled/ and test/ with class subfolders. Run it again
to resume. Every run after a folder's first finds its features in the cache.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

import tf_ssl
from tf_ssl.networks.catalog import DINOV2


def the_script(folder: Path) -> float:
    """The class token of the middle 224 pixels of 256, and scikit-learn's defaults."""
    encoder = tf_ssl.pretrained(DINOV2)

    def embedded(split: str) -> tuple[np.ndarray, list[str]]:
        files = sorted(folder.glob(f"{split}/*/*"))
        squares = (ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)) for file in files)
        pixels = np.array([each.crop((16, 16, 240, 240)) for each in squares], np.float32)
        return encoder.predict(pixels, 16, verbose=0), [file.parent.name for file in files]

    return LogisticRegression(max_iter=1000).fit(*embedded("labelled")).score(*embedded("test"))


def ours(folder: Path, run_dir: Path, minutes: float) -> dict[str, Any]:
    flags = f"--data={folder}/pool", f"--labeled={folder}/labelled", f"--minutes={minutes}"
    command, began = [sys.executable, "-m", "tf_ssl.auto", *flags], time.monotonic()
    subprocess.run([*command, f"--run_dir={run_dir}"], check=True, stdout=sys.stderr)
    row: dict[str, Any] = {"minutes": (time.monotonic() - began) / 60}
    row["pool"] = json.loads((run_dir / "summary.json").read_text())["unlabelled_images"]
    stated = [json.loads(path.read_text()) for path in run_dir.glob("evaluations/auto-*.json")]
    row["stated"] = [round(100 * end) for each in stated for end in each["interval"]]
    return row | {"auto": tf_ssl.load(run_dir).evaluate(folder / "test", metric="top1")["score"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    options = parser.parse_args()
    print(
        "| | The script | auto | Stated interval | Pool images used | Minutes |\n|---|" + "---|" * 5
    )
    for folder in options.folders:
        run_dir = options.out / f"{folder.name}-{options.minutes:g}"
        if not (kept := Path(f"{run_dir}.json")).exists():
            row = ours(folder, run_dir, options.minutes) | {"script": the_script(folder)}
            kept.write_text(json.dumps(row))
        row = json.loads(kept.read_text())
        cells = [folder.name, f"{100 * row['script']:.1f}", f"{100 * row['auto']:.1f}"]
        cells += ["-".join(map(str, row["stated"])), f"{row['pool']:,}", f"{row['minutes']:.1f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
