"""Writes a finished run's embedding of each image.

  python -m tf_ssl.embed --run_dir=DIR --data=SOURCE --output=F.npz [--projector=DIR]

The file holds two arrays: paths, and embeddings.
"""

import dataclasses

import numpy as np

from tf_ssl import command_line
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings, Ranges
from tf_ssl.outputs import Output, OverwriteSettings
from tf_ssl.runs import finished, projector
from tf_ssl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedSettings(OverwriteSettings):
    """What to embed."""

    run_dir: str = setting("A finished run.")
    data: str = setting("An image, a folder of images at any depth, a CSV file or tfds:NAME.")
    output: str = setting("The .npz file to write.")
    projector: str | None = setting(
        "Also write a folder for TensorBoard's projector, with up to 10,000 of the images.", None
    )


def main(arguments: list[str]) -> int:
    values = command_line.parse(arguments, [EmbedSettings, Ranges, CacheSettings], __doc__)
    settings = EmbedSettings.pick(values)
    run, output = finished.open_run(settings.run_dir), Output(settings.output, settings.overwrite)
    board = settings.projector and Output(settings.projector, settings.overwrite, is_folder=True)

    source, _ = command_line.open_and_start(lambda: sources.open_whole(settings.data), values)
    from tf_ssl.runs import prediction  # needs TensorFlow

    data, paths, features = prediction.embedder(run)(source, values)
    with output.writing() as draft, draft.open("wb") as file:
        np.savez(file, paths=np.array(paths), embeddings=features)
    print(f"Wrote {len(paths):,} embeddings of {features.shape[1]} numbers to {output.path}")
    if board:
        with board.writing() as draft:
            projector.write(draft, data, features)
        print(f"To explore them, start TensorBoard with {board.path} as its --logdir.")
    return 0


if __name__ == "__main__":
    command_line.run(main)
