"""Sets lightly's BYOL recipe against `tf_ssl.train` with its defaults, each for a given time.

  python scripts/time_to_accuracy.py --data=CIFAR10 --peers=PYTHON [--minutes 2 7.5]

The peer's minutes are all training. Ours cover the whole command, from reading to the export.
Both are scored alike: the 200 nearest of all training images vote on the test images. The peer's
results are kept in --out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
from sides import launch, plain_folder

from tf_ssl.evaluation import probes
from tf_ssl.runs import finished

# From lightly's cifar10_benchmark.py.
LIGHTLY = {"method": "byol", "image_size": 32, "view_size": 32, "batch_size": 128}
LIGHTLY |= {"hidden_size": 1024, "projection_size": 256, "target_decay": 0.99}
LIGHTLY |= {"optimizer": "sgd", "learning_rate": 0.06, "weight_decay": 5e-4}


def knn(arrays: Mapping[str, np.ndarray]) -> float:
    votes = probes.knn(arrays["train"], arrays["train_labels"], arrays["test"], k=200)
    return float(np.mean(votes.argmax(axis=1) == arrays["test_labels"]))


def peer(options: argparse.Namespace, encoder: str) -> launch.Values:
    values = LIGHTLY | {"encoder": options.peer_encoders[0], "precision": options.peer_precision}
    values |= {"data": str(options.data / "train"), "test": str(options.data / "test")}
    values |= launch.best_peer_settings(
        options.out, options.peers, values | {"data": values["test"]}
    )[0]
    features = launch.place(options.out, values, encoder, options.peer_minutes).with_suffix(".npz")
    values |= {"encoder": encoder, "seconds": 60 * options.peer_minutes, "features": str(features)}
    speed = launch.remembered(options.out, options.peers, "peer", values)["images_per_second"]
    row = {"side": "lightly", "encoder": encoder, "minutes": options.peer_minutes}
    return row | {"images_per_second": speed, "knn": knn(np.load(features))}


def ours(options: argparse.Namespace, minutes: float) -> launch.Values:
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        flags = [f"--data={options.data}", f"--minutes={minutes}", f"--cache_dir={folder}/cache"]
        command = [sys.executable, "-m", "tf_ssl.train", *flags, f"--run_dir={folder}/run"]
        began = time.monotonic()
        subprocess.run(command, check=True, stdout=sys.stderr)
        row: launch.Values = {"side": "tf_ssl", "minutes": (time.monotonic() - began) / 60}
        run = finished.Run.open(Path(folder, "run"))
        encoder, arrays = keras.saving.load_model(run.encoder_file), {}
    for split in ("train", "test"):
        images, arrays[f"{split}_labels"] = plain_folder.read(options.data / split)
        arrays[split] = encoder.predict(images, batch_size=250, verbose=0)
    row |= {"encoder": run.config.encoder, "images_per_second": run.summary["images_per_second"]}
    return row | {"knn": knn(arrays)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="train/ and test/, 32 pixels")
    parser.add_argument("--peers", required=True, help="a python with sides/requirements.txt")
    parser.add_argument("--peer_encoders", nargs="*", default=["resnet8"])
    parser.add_argument("--peer_minutes", type=float, default=30)
    parser.add_argument("--peer_precision", choices=("float32", "mixed_bfloat16"), required=True)
    parser.add_argument("--minutes", type=float, nargs="*", default=[7.5])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [peer(options, encoder) for encoder in options.peer_encoders]
    rows += [ours(options, minutes) for minutes in options.minutes]
    if options.json:
        print(json.dumps(rows))
        return
    print("| Side | Encoder | Minutes | Images a second | kNN |\n" + "|---" * 5 + "|")
    line = "| {side} | {encoder} | {minutes:.1f} | {images_per_second:,.0f} | {knn:.1%} |"
    print("\n".join(line.format(**row) for row in rows))


if __name__ == "__main__":
    main()
