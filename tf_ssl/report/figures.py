"""Draws the report's charts and images, as data URIs. No user's text goes into them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from scipy.io import wavfile

from tf_ssl.data.spec import SAMPLE_RATE
from tf_ssl.report import wording

COLOURS = [mpl.colors.to_hex(colour) for colour in mpl.color_sequences["tab10"]]
OTHER_COLOUR = "#d5d8dc"
_NOT_CURVES = {"kind", "step", *wording.PLAIN_NUMBERS} - {"cosine"}
_MAP_SIZE, _MAP_TILE = (1400, 900), 44


def image(pixels: np.ndarray) -> str:
    """Small images stay exact, since the page enlarges them."""
    return _encoded(Image.fromarray(pixels), "png" if len(pixels) <= 48 else "jpeg")


def sound(samples: np.ndarray) -> str:
    wavfile.write(file := io.BytesIO(), SAMPLE_RATE, samples)
    return _data_uri("wav", file, "audio")


def scores(lines: Sequence[Mapping[str, Any]]) -> str:
    """Draws each score of the run's evaluations, with its start as a dashed line."""
    axes = _axes("Step", "Score")
    names = [name for name in lines[0] if name not in _NOT_CURVES]
    names = [name for name in names if name != "accuracy" or "ag" not in names]  # one of SLA's
    for name, colour in zip(names, COLOURS, strict=False):
        axes.plot(*_series(lines, name), "o-", color=colour, label=name, markersize=4)
        axes.axhline(lines[0][name], color=colour, linestyle="--", linewidth=1, alpha=0.6)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False)
    return _svg(axes)


def loss(lines: Sequence[Mapping[str, Any]]) -> str:
    axes, lines = _axes("Step", "Loss"), lines[:: 1 + len(lines) // 1000]
    axes.plot(*_series(lines, "loss"), color=COLOURS[7], marker="." if len(lines) < 20 else "")
    return _svg(axes)


def comparison(result: Mapping[str, Any]) -> str:
    """Draws each candidate's score and interval at each number of labels."""
    counts, rows = wording.comparison_table(result["candidates"])
    axes = _axes("Labels trained on", wording.METRIC_NAMES[result["metric"]], height=4.2)
    for number, (name, entries) in enumerate(rows.items()):
        shift = 0.07 * (number - (len(rows) - 1) / 2)
        places = [place + shift for place, entry in enumerate(entries) if entry]
        score, low, high = np.array([(e["score"], *e["interval"]) for e in entries if e]).T
        axes.plot(places, score, "o-", color=COLOURS[number], label=name, markersize=4, linewidth=1)
        axes.vlines(places, low, high, COLOURS[number])
    axes.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.figure.legend(frameon=False, ncols=2, loc="outside lower center", fontsize=8)
    return _svg(axes)


def embedding_map(points: np.ndarray, images: np.ndarray, colours: Sequence[str]) -> str:
    """Lays the images out at their points, each in a frame of its colour."""
    canvas = Image.new("RGB", _MAP_SIZE, "white")
    shares = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    corners = (shares * (np.array(_MAP_SIZE) - _MAP_TILE)).astype(int)
    for corner, pixels, colour in zip(corners.tolist(), images, colours, strict=True):
        tile = Image.fromarray(pixels).resize((_MAP_TILE - 8,) * 2)
        canvas.paste(ImageOps.expand(tile, 4, colour), tuple(corner))
    return _encoded(canvas, "jpeg")


def _series(lines: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([(line["step"], line[name]) for line in lines], float).reshape(-1, 2).T


def _axes(x_label: str, y_label: str, height: float = 3.0) -> Axes:
    axes = Figure(figsize=(5, height), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _svg(axes: Any) -> str:
    axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_uri("svg+xml", file)


def _encoded(picture: Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind, quality=85)
    return _data_uri(kind, file)


def _data_uri(kind: str, file: io.BytesIO, medium: str = "image") -> str:
    return f"data:{medium}/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
