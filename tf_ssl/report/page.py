"""Fills in the report's template. Everything in it is escaped."""

import re
from collections.abc import Mapping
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
