"""What a user asked for: a new run, or more of one that exists. Loads without TensorFlow."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data.settings import FULL_RANGES, TABLE
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import TASKS
from tf_ssl.networks import catalog
from tf_ssl.runs import commands, directory, settings
from tf_ssl.runs.finished import lasting_name, refuse_transfer
from tf_ssl.runs.settings import RunSettings

# They say where and how a run is carried out, so they can change while it stays the same run.
CIRCUMSTANCES = ("run_dir", "devices", "checkpoint_seconds", "cache_dir", "cache_gb")
# These may move; what they hold is compared instead.
SOURCES = ("data", "labeled")
_SET_BY_AN_ENCODER = ("encoder", "image_size", "view_size", "normalization")


class Request(NamedTuple):
    given: dict[str, Any]  # the flags
    run_dir: Path
    config: dict[str, Any] | None  # if the run exists

    @property
    def values(self) -> dict[str, Any]:
        """The settings that are fixed so far: all of them, if the run exists."""
        if self.config is None:
            return with_encoder_file(self.given)
        names = settings.names_read_by(self.config["method"]) - set(CIRCUMSTANCES)
        stored = settings.declared_defaults(self.config["method"]) | self.config
        values = {name: stored[name] for name in (*names, "decoded_side", "pixel_rule")}
        values |= {
            k: v for k, v in self.given.items() if k in (*CIRCUMSTANCES, *SOURCES, "group_by")
        }
        if (start := self.run_dir / directory.START_ENCODER).exists():
            values["encoder"] = str(start)
        return {name: value for name, value in values.items() if value is not None}

    def refusal(self, difference: str) -> UsageError:
        """Says that the run cannot go on as asked, and gives the command that can."""
        earlier = self.config["requested"] if self.config else {}
        refused = (
            f"{self.run_dir} holds a run, and {difference}. Undo that, or choose a new --run_dir."
        )
        if earlier.get("method") in TASKS:
            return UsageError(refused)
        flags = settings.without_overridden(earlier | self.given, typed=self.given)
        flags = {name: value for name, value in flags.items() if name not in _SET_BY_AN_ENCODER}
        flags |= {"encoder": self.run_dir, "run_dir": f"{self.run_dir.resolve()}-more"}
        return UsageError(
            f"{refused} For more images or more training, start a new run from this one's "
            f"encoder:\n  {commands.to_start(flags)}"
        )


def default_path(given: Mapping[str, Any]) -> Path:
    lasting = {name: value for name, value in given.items() if name not in CIRCUMSTANCES}
    flags = {"method": RunSettings.method, "data": RunSettings.data} | absolute(lasting)
    return directory.default_path(flags["method"], flags["data"], flags)


def make(given: Mapping[str, Any]) -> Request:
    """Refuses what is wrong with the flags, or differs from the run that they lead to."""
    run_dir = Path(given["run_dir"]).expanduser() if "run_dir" in given else default_path(given)
    request = Request(dict(given), run_dir, directory.read_config(run_dir))
    if request.config is None:
        settings.check_request({name: request.values[name] for name in given})
        _check_encoder(request.values.get("encoder", ""))
        return request

    settings.check_request({name: given[name] for name in CIRCUMSTANCES if name in given})
    config, requested = request.config, request.config["requested"]
    changes = [
        f"{_as_flag(name, value)} differs from its {_as_flag(name, config.get(name))}"
        for name, value in given.items()
        if value not in (config.get(name), requested.get(name))
        and name not in CIRCUMSTANCES
        and not (name in SOURCES and config.get(name))
        and not (name == "group_by" and _may_replace(value, config[name]))
    ]
    if changes:
        raise request.refusal(", and ".join(changes))
    return request


def absolute(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values`, with the sources named so that they are found from any folder."""
    named = {name: lasting_name(values[name]) for name in SOURCES if values.get(name)}
    if TABLE.fullmatch(values.get("group_by", "")):
        named["group_by"] = lasting_name(values["group_by"])
    return {**values, **named}


def _may_replace(group_by: str, earlier: str) -> bool:
    """A table can move, and a guess can be turned off. The held-out images must stay the same."""
    return all(map(TABLE.fullmatch, (group_by, earlier))) or (earlier, group_by) == ("auto", "none")


def _as_flag(name: str, value: Any) -> str:
    return f"having no --{name}" if value is None else commands.as_flags({name: value})[0]


def with_encoder_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a run given as the encoder into the file in it, and takes over its pixel ranges."""
    encoder = given.get("encoder", "")
    is_name = re.fullmatch(r"(resnet|wrn|conv)[\dx_]+", encoder)
    if not encoder or is_name or catalog.is_published(encoder):
        return dict(given)
    path = Path(encoder).expanduser()
    if (path / "model.safetensors").is_file():
        return {**given, "encoder": catalog.HUB_PREFIX + encoder}
    path = path / "encoder.keras" if path.is_dir() else path
    config = directory.config_of_encoder(path) or {}
    fitted = {k: config[k] for k, full in FULL_RANGES.items() if config.get(k) not in (None, full)}
    if config and (path.parent / directory.TRAINED_ON).exists():
        fitted["decoded_side"] = config["decoded_side"]  # or its images would not be recognised
    return {**fitted, **given, "encoder": str(path)}


def _check_encoder(encoder: str) -> None:
    path = Path(encoder)
    if config := directory.config_of_encoder(path):
        refuse_transfer(path.parent, config)
    elif encoder.endswith(".keras") and not path.is_file():
        raise UsageError(
            f"{encoder} does not exist. Give --encoder a run, a .keras file or a name."
        )
