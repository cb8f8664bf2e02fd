"""Declares a setting once, as a dataclass field; its checks, flag, help and JSON follow."""

import dataclasses
import math
import os
import shlex
import typing
from collections.abc import Collection, Mapping
from typing import Any, Self

from tf_ssl.core.errors import UsageError


def setting(
    help: str,
    default: Any = None,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Collection[str | int] = (),
    required: bool = False,
    internal: bool = False,
) -> Any:
    """Returns a dataclass field. Without a default it is None until it is given or chosen.

    An `internal` setting is stored with a run, and has no flag.
    """
    limits = {"low": low, "high": high, "choices": tuple(choices)}
    metadata = {"help": help, "required": required, "internal": internal, **limits}
    return dataclasses.field(default=default, metadata=metadata)


def setting_of(group: "type[Settings]", name: str) -> Any:
    """Returns another group's field, for a config that takes only some of that group."""
    field = group.fields()[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


def check(field: dataclasses.Field, value: Any) -> None:
    """Raises `UsageError` unless `value` is one that `field` allows."""
    low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
    if value is None and field.metadata["required"]:
        raise UsageError(f"`{field.name}` is missing. {field.metadata['help']}")
    if choices and value not in (*choices, field.default):
        listed = ", ".join(map(str, choices))
        raise UsageError(f"`{field.name}` must be one of {listed}. Received: {value!r}.")
    kinds = typing.get_args(field.type) or [field.type]
    if isinstance(value, str) and str not in kinds:
        raise UsageError(f"`{field.name}` takes no text. Received: {value!r}.")
    if isinstance(value, float) and kinds[0] is int:
        raise UsageError(f"`{field.name}` must be a whole number. Received: {value}.")
    for number in value if isinstance(value, tuple | list) else [value]:
        if isinstance(number, int | float) and not (
            math.isfinite(number) and low <= number <= high
        ):
            allowed = f"between {low:g} and {high:g}" if high < math.inf else f"{low:g} or more"
            raise UsageError(f"`{field.name}` must be {allowed}. Received: {value}.")


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Every subclass is a frozen dataclass, checked when it is made."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            check(field, getattr(self, name))

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field]:
        return {each.name: each for each in dataclasses.fields(cls) if each.metadata}

    @classmethod
    def pick(cls, values: "Mapping[str, Any] | Settings") -> Self:
        """Makes the group from those of `values` that belong to it."""
        values = values.as_dict() if isinstance(values, Settings) else values
        return cls(**{name: plain(values[name]) for name in cls.fields() if name in values})

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields()}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


class Config(Settings):
    """All the settings of one call, which knows which of them the user gave."""

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() - cls.fields().keys():
            raise UsageError(
                f"There is no setting {name!r}. Choose from {', '.join(cls.fields())}."
            )
        values = {name: value for name, value in values.items() if value is not None}
        return cls.pick(values).replace(given=frozenset(values))

    def with_defaults(self, **chosen: Any) -> Self:
        """Takes those of `chosen` that it has, and that the user left open."""
        names = (chosen.keys() & self.fields().keys()) - self.given
        return self.replace(**{name: chosen[name] for name in names})


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Writes settings as a flag file or a command line holds them."""
    return [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in values.items()
    ]


def as_command(name: str, values: Mapping[str, Any]) -> str:
    return shlex.join(["python", "-m", f"tf_ssl.{name}", *as_flags(values)])


def plain(value: Any) -> Any:
    """JSON has lists for tuples, and a program may give a `Path` for text."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
