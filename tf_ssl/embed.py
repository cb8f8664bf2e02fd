"""Writes each image's embedding by a finished run, or by a pretrained network.

  python -m tf_ssl.embed --run_dir=DIR --data=SOURCE --output=F.npz [--projector=DIR]
  python -m tf_ssl.embed --encoder=hf:facebook/dinov2-small --data=SOURCE --output=F.npz

The file holds two arrays: paths, and embeddings.
"""

import numpy as np

from tf_ssl.cli import command_line, projector
from tf_ssl.core.outputs import Output
from tf_ssl.workflows.use import EmbedConfig, embed


@command_line.command
def main(arguments: list[str]) -> int:
    config = EmbedConfig.of(command_line.parse(arguments, [EmbedConfig], __doc__))
    config.run()  # a wrong run is named before a wrong output
    output = Output(config.output, config.overwrite)
    board = config.projector and Output(config.projector, config.overwrite, is_folder=True)
    ((data, paths, features),) = embed(config)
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
