"""Writes a finished run's embedding of each image.

  python -m tf_ssl.embed --run_dir=DIR --data=SOURCE --output=F.npz [--projector=DIR]

The file holds two arrays: paths, and embeddings.
"""

import dataclasses
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tf_ssl import command_line, storage
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings
from tf_ssl.runs import finished, projector
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedSettings(Settings):
    """What to embed."""

    run_dir: str = setting("A finished run.")
    data: str = setting("An image, a folder of images at any depth, a CSV file or tfds:NAME.")
    output: str = setting(
        "The .npz file to write. It replaces earlier embeddings, and nothing else."
    )
    projector: str | None = setting(
        "Also write a folder for TensorBoard's projector, with up to 10,000 of the images.", None
    )


def main(arguments: list[str]) -> int:
    values = command_line.parse(arguments, [EmbedSettings, CacheSettings], __doc__)
    settings = EmbedSettings.pick(values)
    run, output = finished.open_run(settings.run_dir), Path(settings.output).expanduser()
    storage.check_output(output, _holds_embeddings)
    if board := settings.projector and Path(settings.projector).expanduser():
        projector.check_output(board)

    source, _ = command_line.open_and_start(lambda: sources.open_whole(settings.data), values)
    from tf_ssl.runs import prediction  # needs TensorFlow

    data, paths, features = prediction.embedder(run)(source, values)
    with storage.replacing(output) as file:
        np.savez(file, paths=np.array(paths), embeddings=features)
    print(f"Wrote {len(paths):,} embeddings of {features.shape[1]} numbers to {output}")
    if board:
        projector.write(board, data, features)
        print(f"To explore them, start TensorBoard with {board} as its --logdir.")
    return 0


def _holds_embeddings(file: BinaryIO) -> bool:
    names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    return names == ["paths.npy", "embeddings.npy"]


if __name__ == "__main__":
    command_line.run(main)
