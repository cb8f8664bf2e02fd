"""What the commands share: flags made from settings, and how a command starts and ends."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import logging
import os
import re
import signal
import sys
import textwrap
import typing
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from absl import flags

from tf_ssl.core import messages, settings, storage
from tf_ssl.core.errors import Stopped, UsageError
from tf_ssl.core.settings import Settings
from tf_ssl.training.cluster import STANDARD_ERROR

Main = Callable[[list[str]], int]
Groups = Sequence[type[Settings]]

RESUMABLE = "Run the same command again to resume."
_DEFINITIONS: dict[Any, Any] = {bool: flags.DEFINE_boolean, list[str]: flags.DEFINE_multi_string}
# What these say, the commands say themselves or have no use for.
_TALKATIVE_LIBRARIES = ("tifffile", "tf2onnx", "optuna", "tensorflow")


def run(main: Main, after_a_stop: str = "") -> NoReturn:
    """Exits with the status of `main`: or 2 for a user's mistake, 3 for trouble outside."""

    def leave(status: int, message: str) -> NoReturn:
        # At once: an exception can be swallowed, and a clean exit waits for lost workers.
        with contextlib.suppress(OSError):
            os.write(STANDARD_ERROR, f"{message.strip()}\n".encode(errors="backslashreplace"))
        storage.remove_scratch()
        os._exit(status)

    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: leave(128 + number, f"Stopped. {after_a_stop}"))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
        for name in _TALKATIVE_LIBRARIES:
            logging.getLogger(name).disabled = True
    gc.set_threshold(100_000)  # importing and tracing make millions of objects, and free few
    try:
        status = main(sys.argv[1:])
        gc.freeze()  # or Python would spend a second on them as it exits
        sys.exit(status)
    except UsageError as error:
        leave(2, f"Error: {error}")
    except (Stopped, OSError) as error:
        leave(3, f"Error: {str(error).rstrip('.')}. {after_a_stop}")


def command(main: Main) -> Main:
    """Has `main` show the library's progress, and name settings as flags in its errors."""

    @functools.wraps(main)
    def as_command(arguments: list[str]) -> int:
        with messages.showing(with_flags), reworded(with_flags):
            return main(arguments)

    return as_command


@contextlib.contextmanager
def reworded(reword: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.args = (reword(str(error)),)
        raise


def with_flags(text: str, renamed: Mapping[str, str] | None = None) -> str:
    """
    >>> with_flags("Lower `batch_size`, or give `keep_best=False`.")
    'Lower --batch_size, or give --nokeep_best.'
    """

    def as_flag(match: re.Match[str]) -> str:
        name, value = (renamed or {}).get(match[1], match[1]), match[2] or ""
        if match[1] not in _known_names(Settings):  # as in the name of a user's file
            return match[0]
        return f"--no{name}" if value == "=False" else f"--{name}{value}"

    return re.sub(r"`([a-z_0-9]+)(=[^`]*)?`", as_flag, text)


def show(*lines: str) -> None:
    print(with_flags("\n".join(lines)))


def parse(
    arguments: list[str], groups: Groups, usage: str, only: Collection[str] | None = None
) -> dict[str, Any]:
    """Returns the settings that `arguments` give, directly or through a flag file.

    With `only`, the groups after the first offer no other names.
    """
    offered = [
        (next(c for c in group.__mro__ if name in inspect.get_annotations(c)), field)
        for group in groups
        for name, field in group.fields().items()
        if not field.metadata["internal"] and (only is None or group is groups[0] or name in only)
    ]
    if {"-h", "--help"} & set(arguments):
        sys.stdout.write(_help(offered, usage) + "\n")  # in one piece, so that `| head` works
        sys.exit(0)
    return _given(arguments, {field.name: field for _, field in reversed(offered)})


def typed(arguments: list[str]) -> set[str]:
    """Returns the names of the flags on the command line itself."""
    names = {each.lstrip("-").partition("=")[0] for each in arguments if each.startswith("-")}
    return names | {name.removeprefix("no") for name in names}


def _known_names(group: type[Settings]) -> set[str]:
    return {"protocol", *group.fields()}.union(*map(_known_names, group.__subclasses__()))


def _given(arguments: list[str], fields: Mapping[str, dataclasses.Field]) -> dict[str, Any]:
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
    settings.check(field, value)
    return value


def _help(offered: Sequence[tuple[type, dataclasses.Field]], usage: str) -> str:
    """Lists each flag under the group that declares it."""
    lines, by_group = [usage.strip()], dict[type, dict[str, dataclasses.Field]]()
    for group, field in offered:
        by_group.setdefault(group, {})[field.name] = field
    for group, fields in by_group.items():
        lines += ["", with_flags(str(group.__doc__).splitlines()[0])]
        for field in fields.values():
            choices = ", ".join(map(str, field.metadata["choices"]))
            text = with_flags((f"One of {choices}. " if choices else "") + field.metadata["help"])
            indent = " " * 6
            lines += [f"  --{field.name}{_default_text(field.default)}"]
            lines += textwrap.wrap(text, 80, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)


def _default_text(default: Any) -> str:
    if default in (None, ()):
        return ""
    parts = default if isinstance(default, tuple) else [default]
    return "=" + ",".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)
