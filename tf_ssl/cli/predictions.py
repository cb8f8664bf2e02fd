"""Writes what `predict` finds: a CSV of labels or boxes, or a folder of masks or depth maps."""

import collections
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from tf_ssl.cli import spreadsheet
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import Output
from tf_ssl.data import sources
from tf_ssl.runs.finished import Run
from tf_ssl.training import cluster
from tf_ssl.workflows import use
from tf_ssl.workflows.use import PredictConfig

COLUMNS = ("path", "label", "probability", "unsure")
CORNERS = ("left", "top", "right", "bottom")
_YES_OR_NO = {True: "yes", False: "no"}

Place = tuple[str, int]  # a split, and a row in it
Row = tuple[Any, ...]  # path, label, probability, and then `unfamiliar` or the corners


def write(runs: list[Run], config: PredictConfig) -> str:
    """Returns what was written, in words."""
    method, choice = runs[0].config.method, use.load_config_of(config)
    is_table = method not in ("segmentation", "depth")
    output = Output(config.output, config.overwrite) if is_table else None
    for run in () if config.support or runs[0].is_transfer else runs:
        run.classifier(config.classifier, config.head)  # a mistake is found before Keras loads
    source, _ = cluster.open_and_start(lambda: sources.open_images(config.data), [config.data])
    from tf_ssl.evaluation.dense import SURE
    from tf_ssl.serving import answers

    if output and not runs[0].is_transfer:
        models = use.ensemble(runs, choice)
        parts = answers.predict(models, source, config.ten_crop, None)
        rows = [row for part in parts for row in _label_rows(part)]
        return _write_table(output, rows, "predictions", config, answers.usual_threshold(models))
    log.info(f"Using the {method} model in {runs[0].path}")
    data = (model := use.load(runs[0], choice)).read(source)
    if output:
        return _write_table(output, [*_box_rows(model, data)], "boxes", config, SURE)
    names = _png_names(data, folder := Path(config.output).expanduser())
    with Output(folder, config.overwrite, is_folder=True, files=names.values()).writing() as draft:
        for name, answer in zip(names.values(), model.answers(data), strict=True):
            _write_png(answer, model.depth_scale, draft / name)
    return f"Wrote {len(names):,} {'depth maps' if method == 'depth' else 'masks'} to {folder}"


def _label_rows(part: Any) -> Iterator[Row]:
    """With several labels an image, each that is likelier than not gets a row."""
    index = {name: i for i, name in enumerate(part.class_names)}
    for path, labels, probabilities, is_unfamiliar in zip(
        part.paths, part.labels, part.probabilities, part.unfamiliar, strict=True
    ):
        for label in labels if isinstance(labels, list) else [labels]:
            yield path, label, probabilities[index[label]], _YES_OR_NO[is_unfamiliar]


def _box_rows(model: Any, data: sources.Decoded) -> Iterator[Row]:
    for path, found in zip(data.paths, model.answers(data), strict=True):
        for i in range(found["count"]):
            corners = (f"{edge:.1f}" for edge in found["boxes"][i])
            yield path, model.class_names[found["classes"][i]], found["scores"][i], *corners


def _write_table(
    output: Output, rows: list[Row], kind: str, config: PredictConfig, usual: float
) -> str:
    threshold = usual if config.unsure_below is None else config.unsure_below
    named = spreadsheet.path_writer(output)
    cells = [
        (
            named(path),
            label,
            f"{score:.6f}",
            _YES_OR_NO[score < threshold or more == ["yes"]],
            *more,
        )
        for path, label, score, *more in rows
    ]
    spreadsheet.write(output, COLUMNS + (CORNERS if kind == "boxes" else ("unfamiliar",)), cells)
    unsure = f"{sum(row[3] == 'yes' for row in cells):,} unsure (below {threshold:.0%})"
    if strange := sum(row[4] == "yes" for row in cells):
        unsure += f", of which {strange:,} are unfamiliar"
    return f"Wrote {len(rows):,} {kind} to {output.path}; {unsure}"


def _png_names(data: sources.Decoded, output: Path) -> dict[Place, Path]:
    """Mirrors the images' names. One keeps its own suffix too where two would otherwise collide."""
    names, inputs = {}, set()
    for split, row in ((k, row) for k, each in data.splits.items() for row in each.rows.tolist()):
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


def _write_png(answer: dict[str, np.ndarray], depth_scale: float, path: Path) -> None:
    """Masks and depth maps are written in the form that training reads."""
    from tf_ssl.report import overlays

    if "depth" in answer:
        units = (answer["depth"] * depth_scale).round()
        if units.max() > 2**16 - 2:
            log.info(f"{path.name} is cut off at 16 bits. Train with a lower `depth_scale`.")
        image = Image.fromarray(units.clip(1, 2**16 - 2).astype(np.uint16))
    elif answer["mask"].max() > 255:
        image = Image.fromarray(answer["mask"].astype(np.uint16))
    else:
        image = Image.fromarray(answer["mask"].astype(np.uint8))
        image.putpalette(overlays.colours(np.arange(256)).tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
