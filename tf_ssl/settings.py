"""Declares a setting once, as a dataclass field; its checks, flag, help and JSON follow."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from tf_ssl.errors import UsageError


def setting(
    help: str,
    default: Any = dataclasses.MISSING,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Collection[str | int] = (),
) -> Any:
    """Returns a dataclass field. One without a default is required, or chosen for the user."""
    metadata = {"help": help, "low": low, "high": high, "choices": tuple(choices)}
    return dataclasses.field(default=default, metadata=metadata)


def check(field: dataclasses.Field, value: Any) -> None:
    """Raises `UsageError` unless `value` is one that `field` allows."""
    low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
    if choices and value not in (*choices, field.default):
        listed = ", ".join(map(str, choices))
        raise UsageError(f"{field.name} must be one of {listed}. Received: {value!r}.")
    for number in value if isinstance(value, tuple | list) else [value]:
        if isinstance(number, int | float) and not (
            math.isfinite(number) and low <= number <= high
        ):
            allowed = f"between {low:g} and {high:g}" if high < math.inf else f"{low:g} or more"
            raise UsageError(f"{field.name} must be {allowed}. Received: {value}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, checked when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check(field, getattr(self, field.name))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Makes the group from those entries of `values` that belong to it."""
        names = {field.name for field in dataclasses.fields(cls)}
        for field in dataclasses.fields(cls):
            if field.name not in values and field.default is dataclasses.MISSING:
                raise UsageError(f"--{field.name} is missing. {field.metadata['help']}")
        return cls(**{name: value for name, value in values.items() if name in names})
