"""Writes tiny runs and models with the installed release, for tests/test_stored.py.

    python scripts/write_stored_files.py tests/stored/format-1.tar.xz

Run it once for each format version, from the release that introduces that version. It uses only
the commands and public names. An archive that is checked in is never written again.
"""

import contextlib
import importlib
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tifffile
from PIL import Image

import tf_ssl

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
LABELS = np.arange(24) % 3
COMMON = "--precision=float32 --evaluations=2 --checkpoint_seconds=0"
RUNS = {
    "byol": "train --encoder=tiny.keras --data=photos --steps=8 --batch_size=8 --hidden_size=8 "
    "--projection_size=4 --keep_best",
    "sla": "train --method=sla --encoder=tiny.keras --data=photos --steps=60 --batch_size=8 "
    "--keep_best",
    "scans": "train --method=supervised --encoder=tiny.keras --data=scans --steps=20",
    "few_shot": "train --method=protonet --encoder=tiny.keras --data=kinds --steps=8 --ways=2 "
    "--shots=2 --queries=2",
    "transfer": "transfer --task=segmentation --encoder=tiny.keras --data=scenes --steps=30",
}


class Stop(Exception):
    pass


def command(line: str) -> None:
    name, *flags = line.split()
    importlib.import_module(f"tf_ssl.{name}").main(flags)


@contextlib.contextmanager
def stopping_at(step: int) -> Iterator[None]:
    def stop(callback: Any, *_: Any, **__: Any) -> None:
        if callback.model.step.numpy() == step:
            raise Stop

    with (
        mock.patch.object(keras.callbacks.History, "on_train_batch_begin", stop),
        contextlib.suppress(Stop),
    ):
        yield


def encoder() -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [keras.Input((8, 8, 3)), layers.Rescaling(1 / 255), layers.Conv2D(8, 3, padding="same")]
    stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D()])


def write_images() -> None:
    """Wide photos, white ink on nothing, and scans with a hot pixel pin the input rule."""
    rng = np.random.default_rng(0)

    def put(name: str, values: np.ndarray) -> None:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".tif"):
            tifffile.imwrite(name, values)
        else:
            Image.fromarray(values).save(name)

    def photo(kind: int) -> np.ndarray:
        tint = 50 * np.array([kind & 1, kind >> 1 & 1, kind >> 2])
        return (rng.integers(0, 150, (20, 46, 3)) + tint).astype(np.uint8)

    for i in range(36):
        split, name = "test" if i >= 27 else "train", ("cat", "dog", "émeu")[i % 3]
        put(f"photos/{split}/{name}/{i}.png", photo(2 ** (i % 3)))
        put(f"kinds/kind{i % 6}/{i}.png", photo(i % 6))
    for i in range(12):
        ink = np.full((12, 12, 4), 255, np.uint8)
        ink[..., 3] = 255 * (rng.random((12, 12)) < 0.3)
        scan = rng.integers(100, 300 + 900 * (i % 2), (12, 12)).astype(np.uint16)
        scan[0, 0] = scan[0, 0] if i else 65535
        put(f"scans/{'ab'[i % 2]}/{i}.tif", scan)
        mask = np.zeros((20, 46), np.uint8)
        mask[4:16, 2 * i : 2 * i + 16] = 1
        put(f"scenes/images/{i}.png", photo(0) + 100 * mask[..., None])
        put(f"scenes/masks/{i}.png", mask)
        put(f"new/{i}.png", photo(i % 8))
    for folder in ("photos/train/cat", "new"):
        put(f"{folder}/ink.png", ink)
    put("new/scan.tif", scan)


def write_runs() -> None:
    encoder().save("tiny.keras")
    for name, line in RUNS.items():
        flag = "--output" if name == "transfer" else "--run_dir"
        with stopping_at(5):
            command(f"{line} {COMMON} {flag}=stopped/{name}")
        command(f"{line} {COMMON} {flag}=finished/{name}")
    command("evaluate --run_dir=finished/sla --data=photos --protocol=logistic")
    command(
        "auto --data=photos --labeled=photos --encoder=tiny.keras --minutes=0.01 "
        "--run_dir=finished/auto"
    )
    for output, flags in {
        "sla.csv": "--run_dir=finished/sla",
        "logistic.csv": "--run_dir=finished/sla --classifier=logistic-1",
        "scans.csv": "--run_dir=finished/scans",
        "auto.csv": "--run_dir=finished/auto",
        "few_shot.csv": "--run_dir=finished/few_shot --support=kinds",
        "masks": "--run_dir=finished/transfer",
    }.items():
        command(f"predict {flags} --data=new --output=expected/{output}")
    command("embed --run_dir=finished/byol --data=new --output=expected/byol.npz")


def methods() -> Iterator[tuple[str, Any]]:
    small = {"hidden_size": 8, "projection_size": 4}
    labelled: dict[str, Any] = {"num_classes": 3, "augment": tf_ssl.Augment(8, padding=1)}
    episodes: dict[str, Any] = {"ways": 2, "shots": 2, "queries": 2, "transforms": "rotation2"}
    table: dict[str, Any] = {
        "BYOL": small,
        "SimCLR": {"projection_size": 4},
        "SLA": labelled | {"balance": tf_ssl.Balance([9, 4, 2], ldam=True)},
        "Supervised": labelled,
        "DataAugmentation": labelled,
        "MultiTask": labelled,
        "ProtoNet": episodes,
        "MetaOptNet": episodes | {"solver": "ridge"},
    }
    for name, options in table.items():
        model = getattr(tf_ssl, name)(encoder(), seed=5, **options)
        rate = tf_ssl.warmup_cosine(0.1, 20)
        model.compile(tf_ssl.LARS(rate) if name == "BYOL" else tf_ssl.SGD(rate))
        yield name, model


def write_models() -> None:
    for name, model in methods():
        model.fit(IMAGES, LABELS, batch_size=8, verbose=0)
        model.save(f"models/{name}.keras")
        outputs = model.predict(IMAGES, verbose=0)
        model.fit(IMAGES, LABELS, batch_size=8, verbose=0)
        np.savez(f"expected/{name}.npz", outputs=outputs, features=model.encoder(IMAGES))

    def fit(folder: str) -> Any:
        model = tf_ssl.BYOL(encoder(), hidden_size=8, projection_size=4, seed=5)
        model.compile(tf_ssl.Accumulate(tf_ssl.SGD(0.1), 2))
        slower = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
        model.fit(IMAGES, batch_size=8, epochs=4, callbacks=[slower, tf_ssl.Resume(folder, 0)])
        return model

    with stopping_at(5):
        fit("stopped/fit")
    np.savez("expected/fit.npz", features=fit("finished/fit").encoder(IMAGES))
    np.savez("models/data.npz", images=IMAGES, labels=LABELS)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """TensorBoard's files are named after the machine, and auto's checkpoints take 5 MB."""
    is_kept = not member.name.endswith(("tensorboard", "auto/checkpoints"))
    return member.replace(uname="", gname="", mtime=0, deep=False) if is_kept else None


def main(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("expected", "models"):
            Path(name).mkdir()
        write_images()
        write_runs()
        write_models()
        for path in (*Path().rglob("*.json"), *Path().rglob("*.html")):
            path.write_text(path.read_text().replace(folder, "/moved/away"))
        with tarfile.open(draft := Path(folder, "draft"), "x:xz") as file:
            for path in sorted(set(Path().iterdir()) - {Path(draft.name)}):
                file.add(path, filter=anonymous)
        shutil.copy(draft, archive)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
