"""Fills in the templates of the report and the labelling page. Everything in them is escaped."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup, escape

from tf_ssl.report import figures, wording

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tf_ssl.report", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "image": figures.image,
    "sound": figures.sound,
    "with_code": lambda text: Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text)))),
    "with_interval": wording.with_interval,
    "count": "{:,}".format,
    "percent": "{:.0%}".format,
}
_TEMPLATES.globals |= {"figures": figures, "wording": wording, "zip": zip}


def render(shown: Mapping[str, np.ndarray], **content: Any) -> bytes:
    """`shown` holds the arrays of `pictures`."""
    labels = shown.get("sample_labels", np.zeros(0, int))
    counts = np.bincount(labels[labels >= 0])
    commonest = np.argsort(-counts, kind="stable")[
        : min(np.count_nonzero(counts), len(figures.COLOURS))
    ]
    colours = dict(zip(sorted(commonest), figures.COLOURS, strict=False))
    page = _TEMPLATES.get_template("report.html.jinja").render(
        shown=shown,
        legend={shown["class_names"][label]: colour for label, colour in colours.items()},
        frames=[colours.get(label, figures.OTHER_COLOUR) for label in labels],
        **content,
    )
    return page.encode(errors="backslashreplace")


def for_labelling(
    images: Sequence[Any], known: Sequence[Any], classes: Sequence[Any], table: str, command: str
) -> bytes:
    """The browser runs no script on the page but ours, which it knows by its hash."""
    script = Path(__file__).with_name("label.js").read_text("utf-8")
    page = _TEMPLATES.get_template("label.html.jinja").render(
        content={"images": images, "known": known, "classes": classes, "table": table},
        command=command,
        script=Markup(script),
        script_hash=f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
    )
    return page.encode(errors="backslashreplace")
