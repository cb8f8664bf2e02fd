"""Sets `tf_ssl.auto` against twenty lines of DINOv2 and scikit-learn, on sets with few labels.

  python scripts/few_labels.py FOLDER [FOLDER ...] [--minutes=5] [--out=runs/few_labels]

Each folder holds pool/ without labels, and labelled/ and test/ with class subfolders. Run it again
to resume. The time is that of `tf_ssl.fit`, and is short if the features are in the cache.
"""

import argparse
import csv
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

import tf_ssl
from tf_ssl.networks.catalog import DINOV2
from tf_ssl.runs.directory import read_evaluations

_FEATURES: dict[bytes, np.ndarray] = {}  # by a file's content, as draws share their test images


def the_script(folder: Path) -> float:
    """The class token of the middle 224 pixels of 256, and scikit-learn's defaults."""
    encoder = tf_ssl.pretrained(DINOV2)

    def embedded(split: str) -> tuple[list[np.ndarray], list[str]]:
        files = sorted(folder.glob(f"{split}/*/*"))
        if new := [file for file in files if file.read_bytes() not in _FEATURES]:
            squares = (ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)) for file in new)
            pixels = np.array([each.crop((16, 16, 240, 240)) for each in squares], np.float32)
            found = encoder.predict(pixels, 16, verbose=0)
            _FEATURES.update(zip(map(Path.read_bytes, new), found, strict=True))
        return [_FEATURES[file.read_bytes()] for file in files], [x.parent.name for x in files]

    return LogisticRegression(max_iter=1000).fit(*embedded("labelled")).score(*embedded("test"))


def ours(folder: Path, run_dir: Path, minutes: float, **settings: Any) -> dict[str, Any]:
    began = time.monotonic()
    model = tf_ssl.fit(folder / "pool", folder / "labelled", minutes, run_dir, **settings)
    row: dict[str, Any] = {"minutes": (time.monotonic() - began) / 60}
    row["stated"] = [round(100 * end) for end in _latest(run_dir).get("interval", [])]
    answers = model.predict(folder / "test")
    hits = np.array(answers.labels) == [Path(path).parent.name for path in answers.paths]
    row |= {"auto": hits.mean(), "sure": np.mean(~answers.unsure)}
    row |= {
        "right when sure": hits[~answers.unsure].mean(),
        "unfamiliar": answers.unfamiliar.mean(),
    }

    # A second round, which is given the test images to score, shows what each stage adds.
    with (table := run_dir / "with_test.csv").open("w", newline="") as file:
        parts = {"train": "labelled", "test": "test"}.items()
        files = [(x, split) for split, name in parts for x in folder.absolute().glob(f"{name}/*/*")]
        rows = [(path, path.parent.name, split, "") for path, split in files]
        csv.writer(file).writerows([("path", "label", "split", "subfolder"), *rows])
    tf_ssl.fit(folder / "pool", table, minutes, run_dir, format="none")
    return row | {"stages": [each["score"] for each in _latest(run_dir)["candidates"]]}


def _latest(run_dir: Path) -> dict[str, Any]:
    return [{}, *read_evaluations(run_dir).values()][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    parser.add_argument("--format", default="saved_model", help="none leaves the export out")
    parser.add_argument("--image_size", type=int, help="by default, auto chooses it")
    parser.add_argument("--noscript", action="store_true", help="leave the script out")
    options = parser.parse_args()
    shares = ["script", "auto", "sure", "right when sure", "unfamiliar"]
    print("| |", " | ".join([*shares, "stated", "stages", "minutes"]), "|\n|" + "---|" * 9)
    for folder in options.folders:
        run_dir = options.out / f"{folder.name}-{options.minutes:g}"
        if not (kept := Path(f"{run_dir}.json")).exists():
            shutil.rmtree(run_dir, ignore_errors=True)  # its features stay in the cache
            settings = {"format": options.format, "image_size": options.image_size}
            kept.write_text(json.dumps(ours(folder, run_dir, options.minutes, **settings)))
        row = json.loads(kept.read_text())
        if not (options.noscript or "script" in row):
            kept.write_text(json.dumps(row := row | {"script": the_script(folder)}))
        cells = [folder.name, *(f"{100 * row[name]:.1f}" if name in row else "" for name in shares)]
        cells += [
            "-".join(map(str, row["stated"])),
            ", ".join(f"{100 * x:.1f}" for x in row["stages"]),
        ]
        print("|", " | ".join([*cells, f"{row['minutes']:.1f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
