"""Writes a dense run's masks, depth maps or boxes for new images."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

import tf_ssl.methods.dense.depth
import tf_ssl.methods.dense.detection
import tf_ssl.methods.dense.segmentation  # noqa: F401  (registers what model.keras names)
from tf_ssl.data import decoding, sources
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import dense
from tf_ssl.methods.dense import serving
from tf_ssl.outputs import Output
from tf_ssl.report import overlays
from tf_ssl.runs import prediction, spreadsheet
from tf_ssl.runs.finished import Run
from tf_ssl.runs.messages import say

BOX_COLUMNS = ("path", "label", "probability", "unsure", "left", "top", "right", "bottom")

Place = tuple[str, int]  # a split, and a row in it


def write(run: Run, source: Source, values: Mapping[str, Any]) -> str:
    """Returns what was written, in words."""
    say(f"Using the {run.config['method']} model in {run.path}")
    place, overwrite = Path(values["output"]).expanduser(), values.get("overwrite", False)
    data = prediction.decode(source, run.config, {**values, "cache_gb": 0})
    if run.config["method"] != "detection":
        names = _png_names(data, place)
        with Output(place, overwrite, is_folder=True, files=names.values()).writing() as draft:
            for key, answer in _answers(run, data):
                _write_png(run, answer, draft / names[key])
        kind = "masks" if run.config["method"] == "segmentation" else "depth maps"
        return f"Wrote {len(names):,} {kind} to {place}"

    output = Output(place, overwrite)
    threshold, rows = values.get("unsure_below", dense.SURE), []
    named = spreadsheet.path_writer(output)
    for (name, row), answer in _answers(run, data):
        path = named(source.splits[name].root + source.splits[name].names[row])
        for i in range(answer["count"]):
            label, score = run.config["class_names"][answer["classes"][i]], answer["scores"][i]
            corners = (f"{edge:.1f}" for edge in answer["boxes"][i])
            rows.append(
                (path, label, f"{score:.6f}", "yes" if score < threshold else "no", *corners)
            )
    spreadsheet.write(output, BOX_COLUMNS, rows)
    unsure = sum(row[3] == "yes" for row in rows)
    return f"Wrote {len(rows):,} boxes to {place}; {unsure:,} unsure (below {threshold:.0%})"


def _answers(run: Run, data: sources.Decoded) -> Iterator[tuple[Place, Any]]:
    answer = serving.answerer(prediction.load_model(run.path / "model.keras"))
    for name, row in tqdm(_places(data), "Predicting", leave=False, disable=None):
        store = data.splits[name].store
        yield (name, row), answer(decoding.read_whole(store.split.fetch(row), None, store.ranges))


def _places(data: sources.Decoded) -> list[Place]:
    return [(name, row) for name, images in data.splits.items() for row in images.rows.tolist()]


def _png_names(data: sources.Decoded, output: Path) -> dict[Place, Path]:
    """Mirrors the images' names. One keeps its own suffix too where two would otherwise collide."""
    names, inputs = {}, set()
    for split, row in _places(data):
        listed = data.splits[split].store.split
        below = [each for each in PurePosixPath(listed.names[row]).parts if each not in ("/", "..")]
        names[split, row] = Path(*[split] * (len(data.splits) > 1), *below)
        inputs.add(Path(listed.root + listed.names[row]).resolve())
    counts = collections.Counter(name.with_suffix("") for name in names.values())
    for place, name in names.items():
        stem = name.with_suffix("")
        names[place] = Path(f"{name if counts[stem] > 1 else stem}.png")
        if (output / names[place]).resolve() in inputs:
            raise UsageError(
                f"{output / names[place]} is one of the images. Choose another output."
            )
    return names


def _write_png(run: Run, answer: dense.Answer, path: Path) -> None:
    """Masks and depth maps are written in the form that training reads."""
    if "depth" in answer:
        units = (answer["depth"] * run.config["depth_scale"]).round()
        if units.max() > 2**16 - 2:
            say(f"{path.name} is cut off at 16 bits. Train with a lower --depth_scale.")
        image = Image.fromarray(units.clip(1, 2**16 - 2).astype(np.uint16))
    elif answer["mask"].max() > 255:
        image = Image.fromarray(answer["mask"].astype(np.uint16))
    else:
        image = Image.fromarray(answer["mask"].astype(np.uint8))
        image.putpalette(overlays.colours(np.arange(256)).tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
