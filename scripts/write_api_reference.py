"""Writes docs/api.md from the docstrings of the names that tf_ssl exports."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import tf_ssl

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
_INTRODUCTION = """# API reference

`scripts/write_api_reference.py` writes this page from the docstrings. In the examples, `images` is
an array of small images with two classes of `labels`, and `encoder` is a small Keras model that is
saved as `encoder_file`. `photos` holds the folders `dark/` and `light/`, `run_dir` is a run on
them, and `new/` holds two more images."""
SECTIONS = {
    "From a folder to a model": "fit load Predictor Predictions InputSpec UsageError",
    "Methods": "BYOL SimCLR SLA Supervised DataAugmentation MultiTask ProtoNet MetaOptNet Distill",
    "Base classes": "TwoViews Classifier Method",
    "Networks": "resnet conv4 resnet12 pretrained backbone",
    "Augmentation": "view_pair View Augment",
    "Training": "Muon LARS SGD warmup_cosine Accumulate Balance TargetEMA Resume",
}
MEMBERS = {
    "Predictor": "predict embed evaluate export distill class_names keras_model",
    "Classifier": "objective classifier",
    "TwoViews": "objective",
    "Method": "build_heads minimize pace_encoder",
}


def entry(name: str, thing: Any, level: str) -> str:
    prose, prompt, example = str(inspect.getdoc(thing)).partition(">>> ")
    prose = re.sub(r"^(Args|Returns|Raises):\n((?: {4}.*\n?)+)", _section, prose, flags=re.M)
    parts = [f"{level} `{name}{_signature(thing)}`", prose.strip()]
    return "\n\n".join(parts + [f"```pycon\n{prompt}{example}\n```"] * bool(example))


def _section(match: re.Match[str]) -> str:
    items = re.sub(r"\n +", " ", textwrap.dedent(match[2])).strip()
    if match[1] == "Returns":
        return f"**Returns.** {' '.join(items.split())}\n"
    return f"**{match[1]}.**\n\n" + re.sub(r"^([\w*]+):", r"- `\1`:", items, flags=re.M) + "\n"


def _signature(thing: Any) -> str:
    if not callable(thing) or thing is tf_ssl.UsageError:
        return ""
    function = thing.__init__ if inspect.isclass(thing) else thing
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("<factory>", "...")


def page() -> str:
    parts = [_INTRODUCTION]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts.append(entry(name, thing := getattr(tf_ssl, name), "###"))
            members = MEMBERS.get(name, "").split()
            parts += (entry(f"{name}.{each}", getattr(thing, each), "####") for each in members)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
