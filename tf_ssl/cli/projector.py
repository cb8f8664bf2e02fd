"""Writes embeddings for TensorBoard's projector."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from tf_ssl.cli import spreadsheet
from tf_ssl.data import sources
from tf_ssl.data.spec import drawn_channels

_MOST_SHOWN, _TILE = 10_000, 48
_CONFIG = f"""embeddings {{
  tensor_name: "embeddings"
  tensor_path: "embeddings.tsv"
  metadata_path: "metadata.tsv"
  sprite {{ image_path: "sprite.png" single_image_dim: {_TILE} single_image_dim: {_TILE} }}
}}
"""


def write(folder: Path, data: sources.Decoded, features: np.ndarray) -> None:
    """`features` follow the splits of `data` in turn."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(features))[:_MOST_SHOWN])
    per_row = math.ceil(math.sqrt(len(chosen)))
    sprite, lines, start = Image.new("RGB", (per_row * _TILE,) * 2), ["path\tlabel"], 0
    for images in data.splits.values():
        for i in chosen[(start <= chosen) & (chosen < start + len(images))] - start:
            image, (row, column) = images[i : i + 1], divmod(len(lines) - 1, per_row)
            tile = Image.fromarray(
                image.centres()[0][..., drawn_channels(image.store.shape[2])]
            ).resize((_TILE, _TILE))
            sprite.paste(tile, (column * _TILE, row * _TILE))
            labels = sources.labels_in(image.store.split.class_names[image.rows[0]])
            cells = (next(image.paths), " | ".join(sorted(labels)))
            lines.append("\t".join(spreadsheet.as_text(" ".join(cell.split())) for cell in cells))
        start += len(images)
    folder.mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "embeddings.tsv", features[chosen], fmt="%.6g", delimiter="\t")
    (folder / "metadata.tsv").write_text("\n".join(lines) + "\n", "utf-8", "backslashreplace")
    sprite.save(folder / "sprite.png")
    (folder / "projector_config.pbtxt").write_text(_CONFIG)
