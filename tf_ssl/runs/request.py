"""What a user asked for: a new run, or more of one that exists. Loads without Keras."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import as_command, as_flags, plain
from tf_ssl.data.sources import lasting_name
from tf_ssl.data.spec import FULL_RANGES, TABLE, InputSpec
from tf_ssl.methods.table import METHODS, TASKS
from tf_ssl.networks import catalog
from tf_ssl.runs import config as configs
from tf_ssl.runs import directory
from tf_ssl.runs.config import RUNTIME, SOURCES, DataSettings

NAMES_IN_A_TRANSFER = {"method": "task", "run_dir": "output"}
_NOT_FIXED = (*RUNTIME, "teacher")  # a teacher may be moved
_FRAMING = ("framing", "decoded_side")
_SET_BY_AN_ENCODER = ("encoder", "image_size", "image_width", "view_size", "normalization")


class Request(NamedTuple):
    given: dict[str, Any]  # by the user, in this call
    run_dir: Path
    stored: dict[str, Any] | None  # config.json, if the run exists

    @property
    def config(self) -> Any:
        """A `RunConfig` of the settings that are fixed so far: all of them, if the run exists."""
        if self.stored is None:
            return configs.config_of(with_encoder_file(self.given) | {"run_dir": self.run_dir})
        values = {name: value for name, value in self.stored.items() if name not in RUNTIME}
        values |= {k: v for k, v in self.given.items() if k in (*_NOT_FIXED, *SOURCES, "group_by")}
        if (start := self.run_dir / directory.START_ENCODER).exists():
            values["encoder"] = start
        return configs.config_of(values | {"run_dir": self.run_dir})

    def refusal(self, difference: str) -> UsageError:
        """Says that the run cannot be resumed as asked, and gives the command that can go on."""
        earlier = self.stored["requested"] if self.stored else {}
        refused = (
            f"{self.run_dir} holds a run, and {difference}. Undo that, or choose a new `run_dir`."
        )
        if self.stored and self.stored["method"] not in METHODS.keys() - {"distill"}:
            return UsageError(refused)
        values = configs.without_overridden(earlier | self.given, typed=self.given)
        values = {name: value for name, value in values.items() if name not in _SET_BY_AN_ENCODER}
        values |= {"encoder": self.run_dir, "run_dir": f"{self.run_dir.resolve()}-more"}
        return UsageError(
            f"{refused} For more images or more training, start a new run from this one's "
            f"encoder:\n  {command_for(values)}"
        )


def make(given: Mapping[str, Any]) -> Request:
    """Refuses what is wrong with the settings, or differs from the run that they lead to."""
    given = {name: plain(value) for name, value in given.items() if value is not None}
    run_dir = run_dir_of(given)
    request = Request(dict(given), run_dir, stored := directory.read_config(run_dir))
    if stored is None:
        resolved = with_encoder_file(given)
        configs.check_given({name: resolved[name] for name in given})
        _check_encoder(resolved.get("encoder", ""))
        return request

    configs.check_given({name: given[name] for name in RUNTIME if name in given})
    changes = [
        f"{_text(name, value)} differs from its {_text(name, stored.get(name))}"
        for name, value in given.items()
        if value not in (stored.get(name), stored["requested"].get(name))
        and name not in _NOT_FIXED
        and not (name in SOURCES and stored.get(name))
        and not (name == "group_by" and _may_replace(value, stored[name]))
    ]
    if changes:
        raise request.refusal(", and ".join(changes))
    return request


def run_dir_of(given: Mapping[str, Any]) -> Path:
    return Path(given["run_dir"]).expanduser() if "run_dir" in given else default_path(given)


def default_path(given: Mapping[str, Any]) -> Path:
    """Returns a folder under runs/ that follows from the settings, so that they find it again."""
    lasting = {name: value for name, value in given.items() if name not in RUNTIME}
    values = {"method": DataSettings.method, "data": DataSettings.data} | absolute(lasting)
    words = re.findall(r"\w+", Path(values["data"].split(":")[-1]).name)
    code = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:6]
    return Path("runs", "-".join([values["method"], *words, code]))


def absolute(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values`, with the sources named so that they are found from any folder."""
    named = {name: lasting_name(values[name]) for name in SOURCES if values.get(name)}
    if TABLE.fullmatch(values.get("group_by", "")):
        named["group_by"] = lasting_name(values["group_by"])
    return {**values, **named}


def command_for(values: Mapping[str, Any]) -> str:
    """Returns the command line that starts a run with these settings."""
    if values.get("method") not in TASKS:
        return as_command("train", values)
    return as_command("transfer", {NAMES_IN_A_TRANSFER.get(k, k): v for k, v in values.items()})


def with_encoder_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a run given as the encoder into the file in it, and takes over how it reads images."""
    encoder = given.get("encoder", "")
    spec, path = catalog.find(encoder), Path(encoder).expanduser()
    if not encoder or (spec.weights != "file" if spec else not path.is_dir()):
        return dict(given)
    if (path / "model.safetensors").is_file():
        return {**given, "encoder": catalog.HUB_PREFIX + encoder}
    path = path / directory.ENCODER if path.is_dir() else path
    return {**_inherited_input(path, given), **given, "encoder": str(path)}


def _inherited_input(encoder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The images whose labels it has learned are known by their pixels, in its own framing."""
    stored = directory.config_of_encoder(encoder) or {}
    taken = {k: stored[k] for k, full in FULL_RANGES.items() if stored.get(k) not in (None, full)}
    taken |= (like := InputSpec.pick(stored).like())
    if like and given.get("channels", like["channels"]) != like["channels"]:
        raise UsageError(f"{encoder.parent} has chosen its channels. Leave out `channels`.")
    if not (stored and (encoder.parent / directory.TRAINED_ON).exists()):
        return taken
    own = stored["framing"]
    if given.get("framing", "crop" if given.get("centre_crop", 1) < 1 else own) != own:
        raise UsageError(
            f"{encoder.parent} learned labels with `framing={own}`. In another framing its "
            "training images would not be recognised, and could be scored. Use that framing."
        )
    return taken | {name: stored[name] for name in _FRAMING if name in stored}


def _check_encoder(encoder: str) -> None:
    path = Path(encoder)
    if stored := directory.config_of_encoder(path):
        directory.refuse_transfer(path.parent, stored)
    elif encoder.endswith(".keras") and not path.is_file():
        raise UsageError(
            f"{encoder} does not exist. Give `encoder` a run, a .keras file or a name."
        )
    elif encoder:
        catalog.spec_of(encoder)


def _may_replace(group_by: str, earlier: str) -> bool:
    """A table can move, and a guess can be turned off. The held-out images must stay the same."""
    return all(map(TABLE.fullmatch, (group_by, earlier))) or (earlier, group_by) == ("auto", "none")


def _text(name: str, value: Any) -> str:
    return f"having no `{name}`" if value is None else f"`{as_flags({name: value})[0][2:]}`"
