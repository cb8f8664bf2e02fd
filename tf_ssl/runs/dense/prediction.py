"""Writes a dense run's masks, depth maps or boxes for new images."""

import collections
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin
from tqdm import tqdm

import tf_ssl.methods.dense.depth
import tf_ssl.methods.dense.detection
import tf_ssl.methods.dense.segmentation  # noqa: F401  (registers what model.keras names)
from tf_ssl import storage
from tf_ssl.data import decoding
from tf_ssl.data.dense.names import is_annotation
from tf_ssl.data.listing import Source
from tf_ssl.data.settings import Ranges
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import dense
from tf_ssl.methods.dense import serving
from tf_ssl.report import overlays
from tf_ssl.runs import prediction, spreadsheet
from tf_ssl.runs.finished import Run
from tf_ssl.runs.messages import report_skipped, say

BOX_COLUMNS = ("path", "label", "probability", "unsure", "left", "top", "right", "bottom")
_MARK = ("Software", "tf_ssl")  # in a PNG, so that only our own are replaced

Place = tuple[str, int]  # a split, and a row in it


def write(run: Run, source: Source, output: Path, unsure_below: float | None) -> str:
    """Returns what was written, in words."""
    say(f"Using the {run.config['method']} model in {run.path}")
    places = [
        (split, row)
        for split, listed in source.splits.items()
        for row, name in enumerate(listed.names)
        if not is_annotation(name)
    ]
    names = [name for listed in source.splits.values() for name in listed.names]
    if maps := [name for name in filter(decoding.has_image_suffix, names) if is_annotation(name)]:
        say(f"Passed over {len(maps):,} images in folders of annotations, such as {maps[0]!r}")
    if run.config["method"] != "detection":
        paths = _png_paths(source, places, output)
        written = [
            _write_png(run, answer, paths[place]) for place, answer in _answers(run, source, places)
        ]
        kind = "masks" if run.config["method"] == "segmentation" else "depth maps"
        return f"Wrote {len(written):,} {kind} to {output}"

    spreadsheet.check_output(output, BOX_COLUMNS)
    threshold, rows = dense.SURE if unsure_below is None else unsure_below, []
    for (name, row), answer in _answers(run, source, places):
        path = source.splits[name].root + source.splits[name].names[row]
        for i in range(answer["count"]):
            label, score = run.config["class_names"][answer["classes"][i]], answer["scores"][i]
            corners = (f"{edge:.1f}" for edge in answer["boxes"][i])
            rows.append(
                (path, label, f"{score:.6f}", "yes" if score < threshold else "no", *corners)
            )
    spreadsheet.write(output, BOX_COLUMNS, rows)
    unsure = sum(row[3] == "yes" for row in rows)
    return f"Wrote {len(rows):,} boxes to {output}; {unsure:,} unsure (below {threshold:.0%})"


def _answers(run: Run, source: Source, places: list[Place]) -> Iterator[tuple[Place, Any]]:
    answer = serving.answerer(prediction.load_model(run.path / "model.keras"))
    skipped = []
    for name, row in tqdm(places, "Predicting", leave=False, disable=None):
        split = source.splits[name]
        try:
            pixels = decoding.read_whole(split.fetch(row), None, Ranges.pick(run.config))
        except decoding.UnreadableImage as error:
            skipped.append({"path": split.root + split.names[row], "reason": str(error)})
        else:
            yield (name, row), answer(pixels)
    report_skipped(skipped)
    if len(skipped) == len(places):
        raise UsageError(f"{source.name} has no readable image.")


def _png_paths(source: Source, places: list[Place], output: Path) -> dict[Place, Path]:
    """Mirrors the images' names below `output`, and refuses to replace anyone else's files."""
    if output.exists() and not output.is_dir():
        raise UsageError(f"{output} is a file. Give --output a folder.")
    names = {}
    for split, row in places:
        parts = PurePosixPath(source.splits[split].names[row]).parts
        below = [part for part in parts if part not in ("/", "..")]  # a table can name any path
        names[split, row] = output.joinpath(*[split] * (len(source.splits) > 1), *below)
    # A file such as a.xmp beside a.jpg must not cost that image its plain name.
    stems = {
        place: name.with_suffix("") if decoding.has_image_suffix(name.name) else name
        for place, name in names.items()
    }
    counts = collections.Counter(stems.values())
    paths = {
        place: Path(f"{names[place] if counts[stem] > 1 else stem}.png")
        for place, stem in stems.items()
    }
    mark = "\0".join(_MARK).encode()
    for path in filter(Path.exists, paths.values()):
        storage.check_output(path, lambda file: mark in file.read(2000))
    return paths


def _write_png(run: Run, answer: dense.Answer, path: Path) -> Path:
    """Masks and depth maps are written in the form that training reads."""
    if "depth" in answer:
        units = (answer["depth"] * run.config["depth_scale"]).round()
        if units.max() > 2**16 - 2:
            say(f"{path} is cut off at 16 bits. Train with a lower --depth_scale.")
        image = Image.fromarray(units.clip(1, 2**16 - 2).astype(np.uint16))
    elif answer["mask"].max() > 255:
        image = Image.fromarray(answer["mask"].astype(np.uint16))
    else:
        image = Image.fromarray(answer["mask"].astype(np.uint8))
        image.putpalette(overlays.colours(np.arange(256)).tobytes())
    (text := PngImagePlugin.PngInfo()).add_text(*_MARK)
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(path) as file:
        image.save(file, "png", pnginfo=text)
    return path
