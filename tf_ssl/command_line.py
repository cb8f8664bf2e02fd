"""What the commands share: flags made from settings, and how a command starts and ends."""

import contextlib
import dataclasses
import os
import signal
import sys
import textwrap
import typing
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from absl import flags

from tf_ssl import settings, storage
from tf_ssl.errors import Stopped, UsageError

if TYPE_CHECKING:
    from tf_ssl.runs.devices import Devices

Opened = TypeVar("Opened")
Groups = Sequence[type[settings.Settings]]

_STANDARD_ERROR = 2
_DEFINITIONS: dict[Any, Any] = {bool: flags.DEFINE_boolean, list[str]: flags.DEFINE_multi_string}


def run(main: Callable[[list[str]], int], after_a_stop: str = "") -> NoReturn:
    """Exits with the status of `main`: or 2 for a user's mistake, 3 for trouble outside."""

    def leave(status: int, message: str) -> NoReturn:
        # At once: an exception can be swallowed, and a clean exit waits for lost workers.
        with contextlib.suppress(OSError):
            os.write(_STANDARD_ERROR, f"{message.strip()}\n".encode(errors="backslashreplace"))
        storage.remove_scratch()
        os._exit(status)

    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: leave(128 + number, f"Stopped. {after_a_stop}"))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as error:
        leave(2, f"Error: {error}")
    except (Stopped, OSError) as error:
        leave(3, f"Error: {str(error).rstrip('.')}. {after_a_stop}")


def parse(arguments: list[str], groups: Groups, usage: str) -> dict[str, Any]:
    """Returns the settings that `arguments` give, directly or through `--flagfile`."""
    if {"-h", "--help"} & set(arguments):
        sys.stdout.write(_help(groups, usage) + "\n")  # in one piece, so that `| head` works
        sys.exit(0)
    return _given(arguments, groups)


def typed(arguments: list[str]) -> set[str]:
    """Returns the names of the flags on the command line itself."""
    names = {each.lstrip("-").partition("=")[0] for each in arguments if each.startswith("-")}
    return names | {name.removeprefix("no") for name in names}


def open_and_start(
    open_data: Callable[[], Opened], values: Mapping[str, Any], **options: Any
) -> tuple[Opened, "Devices"]:
    """Opens the data and sets up TensorFlow's devices.

    A folder comes first, so that a mistake in it is reported at once. TFDS comes second, since it
    runs TensorFlow, after which the devices cannot be changed.
    """

    def start() -> "Devices":
        with _quiet():
            from tf_ssl.runs import devices

            return devices.set_up(values.get("devices", "auto"), **options)

    if any(values.get(name, "").startswith("tfds:") for name in ("data", "labeled")):
        hardware = start()
        return open_data(), hardware
    return open_data(), start()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides TensorFlow's start-up messages, unless `TF_CPP_MIN_LOG_LEVEL` is set.

    Its C++ code writes some of them before it reads that variable, hence the file descriptor.
    """
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    original = os.dup(_STANDARD_ERROR)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), _STANDARD_ERROR)
    try:
        yield
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)


def _given(arguments: list[str], groups: Groups) -> dict[str, Any]:
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    values = flags.FlagValues()
    for name, field in fields.items():
        define = _DEFINITIONS.get(field.type, flags.DEFINE_string)
        define(name, None, field.metadata["help"], flag_values=values)
    try:
        _, *stray = values(["", *arguments])
    except (flags.Error, UnicodeDecodeError) as error:
        raise UsageError(f"{str(error).rstrip('.')}. See --help.") from error
    if stray:
        raise UsageError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
    return {
        name: _value(fields[name], values[name].value) for name in fields if values[name].present
    }


def _value(field: dataclasses.Field, text: Any) -> Any:
    if isinstance(text, bool | list):
        return text
    kinds: Sequence[Any] = typing.get_args(field.type) or [field.type]
    takes_two = any(typing.get_origin(each) is tuple for each in (field.type, *kinds))
    kind, *others = typing.get_args(kinds[0]) or kinds
    is_list = Ellipsis in others
    if not text:
        raise UsageError(f"--{field.name} is empty. Give it a value, or leave it out.")
    try:
        parts = tuple(map(kind, text.split(",", -1 if is_list else 1 if takes_two else 0)))
    except ValueError:
        wanted = (
            "a whole number"
            if kind is int
            else "one number or two"
            if takes_two and not is_list
            else "a number"
        )
        raise UsageError(f"--{field.name} must be {wanted}. Received: {text!r}.") from None
    value = parts if is_list or len(parts) > 1 else parts[0]
    try:
        settings.check(field, value)
    except UsageError as error:
        raise UsageError(f"--{error}") from None
    return value


def _help(groups: Groups, usage: str) -> str:
    lines, shown = [usage.strip()], set[tuple[str, str]]()
    for group in filter(dataclasses.fields, groups):
        lines += ["", str(group.__doc__)]
        for field in dataclasses.fields(group):
            if (field.name, field.metadata["help"]) in shown:
                continue
            shown.add((field.name, field.metadata["help"]))
            choices = ", ".join(map(str, field.metadata["choices"]))
            text = (f"One of {choices}. " if choices else "") + field.metadata["help"]
            indent = " " * 6
            lines += [f"  --{field.name}{_default_text(field.default)}"]
            lines += textwrap.wrap(text, 80, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)


def _default_text(default: Any) -> str:
    if default in (None, ()) or default is dataclasses.MISSING:
        return ""
    parts = default if isinstance(default, tuple) else [default]
    return "=" + ",".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)
